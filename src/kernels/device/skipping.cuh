// What attention needs in order to skip keys. Zero times a value that is not finite is NaN, so in eager PyTorch a
// hidden key still spreads one, and only finite ones may be skipped.
#pragma once

#include "numbers.cuh"

// What masks do to the scores of some queries and keys, as bits. A mask's map has them for blocks of this many keys.
constexpr int kShowsSome = 1;
constexpr int kChangesSome = 2;
constexpr int kBiasesSome = 4;  // by more than hiding them
constexpr int kMappedKeys = 128;

struct Strides {
  i64 batch, head, position;
  DEVICE i64 at(int b, int h, int p) const { return b * batch + h * head + p * position; }
};

DEVICE u32 exponent_bits(Half) { return 0x7c007c00; }
DEVICE u32 exponent_bits(BFloat16) { return 0x7f807f80; }

// Keys or values, in rows that start on 16 bytes.
template <class Element>
struct Rows {
  const Element* first;
  Strides strides;

  // Whether any in this thread's share of the rows from `begin` to `end` is NaN or infinite.
  template <int kWidth, int kThreads>
  DEVICE bool spoil(int batch, int head, int begin, int end) const {
    constexpr int kPacks = kWidth / 8;
    const u32 exponents = exponent_bits(Element{}), ones = exponents & ~(exponents << 1);
    const Element* rows = first + strides.at(batch, head, begin);
    const int packs = (end - begin) * kPacks;
    u32 carries = 0;
    for (int pack = threadIdx.x % kThreads; pack < packs; pack += 4 * kThreads) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 at = min(pack + i * kThreads, packs - 1);
        const auto pairs =
            load<4>(reinterpret_cast<const u32*>(rows + at / kPacks * strides.position + at % kPacks * 8));
        for (int j = 0; j < 4; ++j) carries |= (pairs[j] & exponents) + ones;
      }
    }
    return (carries & 0x80008000) != 0;
  }
};
