// Reduces each row and then passes over it again, as a norm does, reading it once. A row is held in registers: by part
// of a warp, by a block, or by a cluster of blocks that send each other their summaries. A row too long for that
// (kStreams) is read twice. Blocks are persistent.
//
// A Form has kReduction, kLanes (in a pack), kPacks (that a thread holds), kRowThreads (of one block), kThreads,
// kCluster and kStreams. A Problem has the type Held, `read(row, column, held)`, which gives the pack's terms, and
// `write(row, column, held, summary)`.
#pragma once

#include "hopper.cuh"

enum class Reduction { kSum, kMax, kMoments, kSoftmax };

// `value` is the sum, the maximum or the mean; `squares` is the sum of squared deviations from the mean, or for a
// softmax that of exp(x - shift_for(maximum)).
struct Summary {
  float value, squares, count;
};

DEVICE float shift_for(float maximum) { return fabsf(maximum) == infinity() ? 0 : maximum; }
DEVICE float exp_beside(float x, float maximum) { return fast_exp2((x - shift_for(maximum)) * 1.44269504f); }

template <Reduction kReduction>
DEVICE Summary merged(Summary a, Summary b) {
  if (kReduction == Reduction::kSum) return {a.value + b.value, 0, 0};
  if (kReduction == Reduction::kMax) return {nan_max(a.value, b.value), 0, 0};
  if (kReduction == Reduction::kSoftmax) {
    const float top = nan_max(a.value, b.value);
    return {top, a.squares * exp_beside(a.value, top) + b.squares * exp_beside(b.value, top), 0};
  }
  const float count = a.count + b.count, apart = b.value - a.value;
  const float share = a.count == 0 ? 1 : b.count * fast_inverse(count);
  return {a.value + apart * share, a.squares + b.squares + apart * (apart * (a.count * share)), count};
}

template <Reduction kReduction, int kWidth>
DEVICE Summary lanes_merged(Summary mine) {
#pragma unroll
  for (int apart = kWidth / 2; apart > 0; apart /= 2) {
    Summary other = {__shfl_xor_sync(kAllLanes, mine.value, apart), 0, 0};
    if (kReduction >= Reduction::kMoments) other.squares = __shfl_xor_sync(kAllLanes, mine.squares, apart);
    if (kReduction == Reduction::kMoments) other.count = __shfl_xor_sync(kAllLanes, mine.count, apart);
    mine = merged<kReduction>(mine, other);
  }
  return mine;
}

// Of the first `used` packs. Moments are taken about the first term, which keeps the digits of a large mean.
template <Reduction kReduction, int kLanes, int kPacks>
DEVICE Summary summary_of(const Pack<float, kLanes> (&terms)[kPacks], int used) {
  const auto over_terms = [&](float total, auto add) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      float more = total;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) more = add(more, terms[pack][lane]);
      total = pack < used ? more : total;
    }
    return total;
  };
  if (kReduction == Reduction::kSum) return {over_terms(0, [](float sum, float x) { return sum + x; }), 0, 0};
  if (kReduction != Reduction::kMoments) {
    const float top = over_terms(-infinity(), [](float most, float x) { return nan_max(most, x); });
    if (kReduction == Reduction::kMax) return {top, 0, 0};
    return {top, over_terms(0, [&](float sum, float x) { return sum + exp_beside(x, top); }), 0};
  }
  const float count = min(max(used, 0), kPacks) * kLanes, first = terms[0][0];
  const float mean =
      used <= 0 ? 0
                : first + over_terms(0, [&](float sum, float x) { return sum + (x - first); }) * fast_inverse(count);
  return {mean, over_terms(0, [&](float sum, float x) { return sum + (x - mean) * (x - mean); }), count};
}

template <class Form>
struct RowMemory {
  static constexpr int kWarps = Form::kThreads / 32, kParts = kWarps * Form::kCluster;
  Pack<float, 4> parts[2][kParts];  // for even and odd turns
  Barrier landed[2];
};

// Merges the summaries of all the warps that share a row.
template <class Form>
DEVICE Summary exchange(Summary mine, u32 turn) {
  using Memory = RowMemory<Form>;
  auto& memory = block_memory<Memory>();
  static_assert(sizeof(memory) <= Form::kSharedBytes);
  const int lane = threadIdx.x % 32;
  auto& parts = memory.parts[turn % 2];
  Pack<float, 4>& place = parts[blockIdx.x % Form::kCluster * Memory::kWarps + threadIdx.x / 32];
  if constexpr (Form::kCluster == 1) {
    if (lane == 0) place = {mine.value, mine.squares, mine.count};
    __syncthreads();
  } else {
    if (threadIdx.x == 0) arrive_expecting(memory.landed[turn % 2], sizeof(parts));
    if (lane < Form::kCluster) send_to(lane, place, memory.landed[turn % 2], {mine.value, mine.squares, mine.count});
    wait_for(memory.landed[turn % 2], turn / 2 % 2);
  }
  constexpr int kWidth = Memory::kParts < 32 ? Memory::kParts : 32;
  Summary all;
#pragma unroll
  for (int first = 0; first < Memory::kParts; first += kWidth) {
    const Pack<float, 4> part = parts[first + lane % kWidth];
    all = first == 0 ? Summary{part[0], part[1], part[2]} : merged<Form::kReduction>(all, {part[0], part[1], part[2]});
  }
  return lanes_merged<Form::kReduction, kWidth>(all);
}

// kLanes divides `columns`.
template <class Form, class Problem>
DEVICE void reduce_rows(const Problem& problem, i64 rows, int columns) {
  constexpr int kLanes = Form::kLanes, kPacks = Form::kPacks, kRowThreads = Form::kRowThreads,
                kCluster = Form::kCluster;
  constexpr int kBlockRows = Form::kThreads / kRowThreads, kStride = kRowThreads * kLanes,
                kChunk = kStride * kPacks * kCluster;
  if constexpr (kCluster > 1) {
    if (threadIdx.x == 0) {
      for (Barrier& barrier : block_memory<RowMemory<Form>>().landed) initialize(barrier, 1);
      publish_barriers();
    }
    sync_cluster();
  }
  const int first_column = blockIdx.x % kCluster * kStride * kPacks + threadIdx.x % kRowThreads * kLanes;
  const int chunks = Form::kStreams ? (columns + kChunk - 1) / kChunk : 1;
  u32 turn = 0;
#pragma unroll 1
  for (i64 first_row = blockIdx.x / kCluster * i64(kBlockRows); first_row < rows;
       first_row += gridDim.x / kCluster * i64(kBlockRows)) {
    const i64 row = first_row + threadIdx.x / kRowThreads;
    typename Problem::Held held[kPacks];
    // What lies beyond the end is read from the end instead, so that no load waits behind a branch.
    const auto read = [&](int column) {
      Pack<float, kLanes> terms[kPacks];
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        terms[pack] = problem.read(min(row, rows - 1), min(column + pack * kStride, columns - kLanes), held[pack]);
      }
      return summary_of<Form::kReduction>(terms, (columns - column + kStride - 1) / kStride);
    };
    Summary summary = read(first_column);
    for (int chunk = 1; chunk < chunks; ++chunk)
      summary = merged<Form::kReduction>(summary, read(first_column + chunk * kChunk));
    summary = lanes_merged<Form::kReduction, (kRowThreads < 32 ? kRowThreads : 32)>(summary);
    if constexpr (kRowThreads > 32) summary = exchange<Form>(summary, turn++);
    if constexpr (Form::kReduction == Reduction::kSoftmax) summary.value = shift_for(summary.value);
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      const int column = first_column + chunk * kChunk;
      if (chunk < chunks - 1) read(column);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (row < rows && column + pack * kStride < columns)
          problem.write(row, column + pack * kStride, held[pack], summary);
      }
    }
  }
}
