// Rotary position embedding of queries and keys in one launch. A thread takes two packs of one head and position,
// half the rotated part apart. What lies beyond the rotated part is copied.
//
// A Form has Element, Angle (the tables' type), kLanes and kInterleaved.
#pragma once

#include "numbers.cuh"

struct Strides {
  i64 batch, head, position;
};

template <class T>
struct Heads {
  const T* from;
  T* to;
  u32 count;
  Strides from_strides, to_strides;
};

template <class Angle>
struct Angles {
  const Angle *cos, *sin;
  const i64* positions;  // null for 0, 1, 2, ...
  i64 rows, cos_stride, sin_stride, positions_batch_stride;
};

template <class Form>
DEVICE void rope(Heads<typename Form::Element> q, Heads<typename Form::Element> k, Angles<typename Form::Angle> angles,
                 u32 length, u32 head_size, u32 pairs) {
  using T = typename Form::Element;
  constexpr int kLanes = Form::kLanes;
  constexpr bool kPairsInPack = Form::kInterleaved && kLanes > 1;
  const u32 rotating = pairs / kLanes, slots = rotating + (head_size - 2 * pairs) / kLanes;
  const u32 all_heads = q.count + k.count,
            blocks_per_batch = (all_heads * length * slots + blockDim.x - 1) / blockDim.x;
  const u32 batch = blockIdx.x / blocks_per_batch, item = blockIdx.x % blocks_per_batch * blockDim.x + threadIdx.x;
  const u32 slot = item % slots, row = item / slots;
  if (row >= all_heads * length) return;

  // Neighbouring rows are those that are neighbours in memory.
  const bool heads_are_inner = q.from_strides.head < q.from_strides.position;
  const u32 inner_count = heads_are_inner ? all_heads : length, outer = row / inner_count, inner = row % inner_count;
  const u32 place = heads_are_inner ? outer : inner, number = heads_are_inner ? inner : outer;
  const Heads<T> heads = number < q.count ? q : k;
  const u32 head = number < q.count ? number : number - q.count;
  const auto start = [&](Strides strides) {
    return batch * strides.batch + head * strides.head + place * strides.position;
  };
  const T* from = heads.from + start(heads.from_strides);
  T* to = heads.to + start(heads.to_strides);
  if (slot >= rotating) return store(to + pairs + slot * kLanes, load<kLanes>(from + pairs + slot * kLanes));

  const bool are_neighbours = Form::kInterleaved && !kPairsInPack;
  const u32 at[2] = {are_neighbours ? 2 * slot : slot * kLanes, are_neighbours ? 2 * slot + 1 : slot * kLanes + pairs};
  const Pack<T, kLanes> x[2] = {load<kLanes>(from + at[0]), load<kLanes>(from + at[1])};

  const i64 position =
      angles.positions != nullptr ? angles.positions[batch * angles.positions_batch_stride + place] : place;
  const i64 table_row = min(max(within(position, angles.rows, true), 0ll), angles.rows - 1);
  const auto read = [&](const typename Form::Angle* table, i64 stride) {
    constexpr int kRun = kPairsInPack ? kLanes / 2 : kLanes;
    Pack<float, kLanes> wide;
#pragma unroll
    for (int run = 0; run < kLanes / kRun; ++run) {
      const auto given = load<kRun>(table + table_row * stride + (Form::kInterleaved ? at[run] / 2 : at[0]));
      for (int i = 0; i < kRun; ++i) wide[run * kRun + i] = widen(given[i]);
    }
    return wide;
  };
  const Pack<float, kLanes> cos = read(angles.cos, angles.cos_stride), sin = read(angles.sin, angles.sin_stride);

  Pack<float, kLanes> turned[2];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    // Where the pair's two values are, counting through both packs.
    const int u = kPairsInPack ? 2 * i : i, v = kPairsInPack ? u + 1 : i + kLanes;
    const float a = widen(x[u / kLanes][u % kLanes]), b = widen(x[v / kLanes][v % kLanes]);
    turned[u / kLanes][u % kLanes] = a * cos[i] - b * sin[i];
    turned[v / kLanes][v % kLanes] = b * cos[i] + a * sin[i];
  }
  for (int half = 0; half < 2; ++half) store_rounded(to + at[half], turned[half]);
}
