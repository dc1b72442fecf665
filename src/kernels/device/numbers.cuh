// Number formats, vector loads and stores, and what a warp's lanes do together. It needs no header of NVIDIA's.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kAllLanes = 0xffffffff;

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
struct Float8 {  // e4m3
  u8 bits;
};

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }

// The index. One that `counts` and is out of range stops the device with an assertion, as in PyTorch.
DEVICE i64 within(i64 index, i64 extent, bool counts) {
  assert(!counts || (0 <= index && index < extent) || !"index out of range");
  return index;
}

DEVICE float widen(float x) { return x; }
DEVICE float widen(BFloat16 x) {
  float wide;
  asm("mov.b32 %0, {%1, %2};" : "=f"(wide) : "h"(u16(0)), "h"(x.bits));
  return wide;
}
DEVICE float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE float widen(Float8 x) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(x.bits)));
  return widen(Half{u16(halves)});
}

// Two numbers, rounded to the first argument's type, with `a` in the low bits. Float8 saturates.
DEVICE u32 narrow_pair(Half, float a, float b) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  return pair;
}
DEVICE u32 narrow_pair(BFloat16, float a, float b) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(a), "f"(b));
  return pair;
}
DEVICE u32 narrow_pair(Float8, float a, float b) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(a), "f"(b));
  return pair;
}

DEVICE void widen_pair(Half, u32 pair, float& a, float& b) {
  a = widen(Half{u16(pair)}), b = widen(Half{u16(pair >> 16)});
}
DEVICE void widen_pair(BFloat16, u32 pair, float& a, float& b) {
  a = __uint_as_float(pair << 16), b = __uint_as_float(pair & 0xffff0000);
}

template <class T>
DEVICE T narrow(float x) {
  if constexpr (sizeof(T) == 4) {
    return x;
  } else {
    return {decltype(T::bits)(narrow_pair(T{}, x, 0))};
  }
}

template <class T>
DEVICE float rounded(float x) {
  return widen(narrow<T>(x));
}
template <>
DEVICE float rounded<BFloat16>(float x) {
  return __uint_as_float(narrow_pair(BFloat16{}, 0, x));
}

// Within a few units in the last place. Results below the normal range are zero.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float nan_max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float nan_min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Each of the four digits picks a byte of `x`. With 8 added, it gives that byte's top bit eight times.
DEVICE u32 pick_bytes(u32 x, u32 digits) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(x) : "r"(digits));
  return x;
}

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
  DEVICE T& operator[](int i) { return at[i]; }
  DEVICE const T& operator[](int i) const { return at[i]; }
};

// The type that moves this many bytes, or 16 of them, in one instruction.
DEVICE u8 word_for(Pack<u8, 1>);
DEVICE u16 word_for(Pack<u8, 2>);
DEVICE u32 word_for(Pack<u8, 4>);
DEVICE uint2 word_for(Pack<u8, 8>);
DEVICE uint4 word_for(Pack<u8, 16>);
template <class P>
using Word = decltype(word_for(Pack<u8, alignof(P)>{}));

// From memory that this kernel does not write, aligned as the result is.
template <int N, class T>
DEVICE Pack<T, N> load(const T* from) {
  using W = Word<Pack<T, N>>;
  W words[sizeof(T) * N / sizeof(W)];
  for (int i = 0; i < int(sizeof(words) / sizeof(W)); ++i) words[i] = __ldg(reinterpret_cast<const W*>(from) + i);
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof(pack));
  return pack;
}

template <class T, int N>
DEVICE void store(T* to, const Pack<T, N>& pack) {
  using W = Word<Pack<T, N>>;
  W words[sizeof(T) * N / sizeof(W)];
  memcpy(words, &pack, sizeof(pack));
  for (int i = 0; i < int(sizeof(words) / sizeof(W)); ++i) reinterpret_cast<W*>(to)[i] = words[i];
}

template <class T, int N>
DEVICE void store_rounded(T* to, const Pack<float, N>& values) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    Pack<u32, N / 2> pairs;
    for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_pair(T{}, values[2 * i], values[2 * i + 1]);
    store(reinterpret_cast<u32*>(to), pairs);
  } else {
    Pack<T, N> pack;
    for (int i = 0; i < N; ++i) pack[i] = narrow<T>(values[i]);
    store(to, pack);
  }
}

// Every lane gets the result for its run of kWidth lanes, which are kStep apart.
template <int kWidth, int kStep = 1, class T, class Merge>
DEVICE T across_lanes(T value, Merge merge) {
  for (int apart = kWidth / 2; apart > 0; apart /= 2)
    value = merge(value, T(__shfl_xor_sync(kAllLanes, value, apart * kStep)));
  return value;
}
template <int kWidth, class T>
DEVICE T lanes_sum(T value) {
  return across_lanes<kWidth>(value, [](T a, T b) { return a + b; });
}
template <int kWidth, class T>
DEVICE T lanes_max(T value) {
  return across_lanes<kWidth>(value, [](T a, T b) { return max(a, b); });
}

// Of a dividend that is not negative.
DEVICE int quotient(int x, u32 by) { return int(u32(x) / by); }
DEVICE i64 quotient(i64 x, u64 by) { return i64(u64(x) / by); }
DEVICE int rest(int x, u32 by) { return int(u32(x) % by); }
DEVICE i64 rest(i64 x, u64 by) { return i64(u64(x) % by); }

template <class To, class From>
DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}
