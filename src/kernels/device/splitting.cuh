// float32 on half-precision tensor cores. A value is scaled by a power of two and rounded to float16, which has TF32's
// significand. For float32's accuracy a second float16 holds what the rounding lost.
#pragma once

#include "numbers.cuh"

DEVICE float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

// The largest magnitude and the smallest but zero, as their bits without the sign. NaN is the largest of all.
struct Spread {
  u32 largest = 0;
  u32 below_smallest = 0xffffffff;
  DEVICE static u32 size_of(float x) { return __float_as_uint(x) * 2; }
  DEVICE void add(float x) {
    largest = max(largest, size_of(x));
    below_smallest = min(below_smallest, size_of(x) - 1);
  }
  DEVICE bool has_below(float limit) const { return below_smallest < size_of(limit) - 1; }
  DEVICE bool overflows(int scale) const { return largest >= size_of(65504 * power_of_two(scale)); }
};

// The exponent of the scale which, divided out, puts `largest` in [2^top, 2^(top + 1)). It is bounded, so that the
// product of two scales is a normal number.
DEVICE int scale_for(u32 largest, int top) {
  return min(max(largest == 0 ? 0 : int(largest >> 24) - 127, -45), 45) - top;
}

// Scaled values below this lose bits to underflow.
template <bool kSplits>
constexpr int kLeastExponent = kSplits ? -4 : -14;

// These add up to more than zero if more than one value in 16 loses bits, or more than one in 256 vanishes.
template <bool kSplits>
DEVICE int misfit_of(float x, int scale) {
  const float size = fabsf(x);
  return 16 * (size < power_of_two(scale + kLeastExponent<kSplits>)) + 240 * (size < power_of_two(scale - 24)) -
         255 * (size == 0) - 1;
}

DEVICE void split_pair(float a, float b, float inverse_scale, u32& high, u32& low) {
  a *= inverse_scale;
  b *= inverse_scale;
  high = narrow_pair(Half{}, a, b);
  low = narrow_pair(Half{}, a - widen(Half{u16(high)}), b - widen(Half{u16(high >> 16)}));
}
