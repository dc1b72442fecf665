// Rotary position embedding of queries and keys in one launch. A thread takes two packs of one position, half the
// rotated part apart, in kHeads heads, and so reads their angles once. What lies beyond the rotated part is copied.
//
// A Form has Element, Angle (the tables' type), kLanes and kInterleaved.
#pragma once

#include "numbers.cuh"

constexpr int kHeads = 4;

struct Strides {
  i64 batch, head, position;
};

template <class T>
struct Heads {
  const T* from;
  T* to;
  int count;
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
                 u32 batches, u32 length, u32 head_size, u32 pairs) {
  using T = typename Form::Element;
  constexpr int kLanes = Form::kLanes;
  constexpr bool kPairsInPack = Form::kInterleaved && kLanes > 1;
  const u32 rotating = pairs / kLanes, slots = rotating + (head_size - 2 * pairs) / kLanes;
  const u32 q_groups = (q.count + kHeads - 1) / kHeads, groups = q_groups + (k.count + kHeads - 1) / kHeads;
  const u32 blocks_per_group = (length * slots + blockDim.x - 1) / blockDim.x;
  const u32 item = blockIdx.x % blocks_per_group * blockDim.x + threadIdx.x, slot = item % slots, place = item / slots;
  const u32 group = blockIdx.x / blocks_per_group % groups, batch = blockIdx.x / blocks_per_group / groups;
  if (place >= length || batch >= batches) return;

  const Heads<T> heads = group < q_groups ? q : k;
  const int first_head = (group < q_groups ? group : group - q_groups) * kHeads, count = heads.count - first_head;
  const auto start = [&](Strides strides) { return batch * strides.batch + first_head * strides.head + place * strides.position; };
  const T* from = heads.from + start(heads.from_strides);
  T* to = heads.to + start(heads.to_strides);
  if (slot >= rotating) {
    const int at = pairs + slot * kLanes;
    for (int head = 0; head < min(count, kHeads); ++head) {
      store(to + head * heads.to_strides.head + at, load<kLanes>(from + head * heads.from_strides.head + at));
    }
    return;
  }

  const bool are_neighbours = Form::kInterleaved && !kPairsInPack;
  const u32 at[2] = {are_neighbours ? 2 * slot : slot * kLanes, are_neighbours ? 2 * slot + 1 : slot * kLanes + pairs};
  Pack<T, kLanes> x[kHeads][2];
#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) x[i / 2][i % 2] = load<kLanes, true>(from + min(i / 2, count - 1) * heads.from_strides.head + at[i % 2]);

  // A position outside the tables gives NaN.
  const i64 position = angles.positions != nullptr ? angles.positions[batch * angles.positions_batch_stride + place] : place;
  const bool is_known = position >= 0 && position < angles.rows;
  const auto read = [&](const typename Form::Angle* table, i64 stride) {
    constexpr int kRun = kPairsInPack ? kLanes / 2 : kLanes;
    Pack<float, kLanes> wide;
#pragma unroll
    for (int run = 0; run < kLanes / kRun; ++run) {
      const auto given = load<kRun>(table + (is_known ? position : 0) * stride + (Form::kInterleaved ? at[run] / 2 : at[0]));
      for (int i = 0; i < kRun; ++i) wide[run * kRun + i] = is_known ? widen(given[i]) : not_a_number();
    }
    return wide;
  };
  const Pack<float, kLanes> cos = read(angles.cos, angles.cos_stride), sin = read(angles.sin, angles.sin_stride);

#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    Pack<float, kLanes> turned[2];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      // Where the pair's two values are, counting through both packs.
      const int u = kPairsInPack ? 2 * i : i, v = kPairsInPack ? u + 1 : i + kLanes;
      const float a = widen(x[head][u / kLanes][u % kLanes]), b = widen(x[head][v / kLanes][v % kLanes]);
      turned[u / kLanes][u % kLanes] = a * cos[i] - b * sin[i];
      turned[v / kLanes][v % kLanes] = b * cos[i] + a * sin[i];
    }
    if (head < count) {
      for (int half = 0; half < 2; ++half) store_rounded(to + head * heads.to_strides.head + at[half], turned[half]);
    }
  }
}
