// Attention's gradients, in three launches: `prepare_gradients`, `attention_backward` and `finish_gradients`.
//
// A persistent block takes a tile of 128 keys at a time, and steps through the queries that see them. Two warpgroups
// take 64 keys each. They compute the weights again, and from them the slopes, which are the scores' gradients, and
// keep the sums for their keys and values in registers. A third warpgroup multiplies the slopes by the keys, and adds
// that to the queries' gradients in memory. One thread loads. Only rings join them, so while one does its arithmetic,
// the others have the tensor cores.
//
// A Form has: Element, kDepth (of a head), kHead (which TMA fills it up to with zeros), kStages, kValueBuffers, the
// products `by_keys`, `by_queries` and `for_queries`, and these:
//   kIsWide   its sums leave no registers for keys and values, or for unrounded weights beside their gradients
//   kCausal   query i sees the keys up to i
//   kMasked   by a MaskTensor of MaskValue
//   kDrops    dropout follows the softmax
//   kIsVast   Element has a float's range, so a sum could overflow where its scaled value fits: the slopes are scaled
//             instead. Float16 ones are not, as they would underflow
#pragma once

#include "dropout.cuh"
#include "hopper.cuh"
#include "mask_tensor.cuh"

constexpr int kTileKeys = kMappedKeys;
constexpr int kStepQueries = kMappedQueries;
constexpr int kSlopeBuffers = 2;
constexpr float kLog2OfE = 1.44269504f;

// What the steps need of 64 queries, each where `place_of` says.
struct QueryNotes {
  float shift[64];  // their log-sum-exp
  float mean[64];   // of their weights' gradients, by those weights, and scaled as the slopes are

  // A thread's four queries among 16 are neighbours.
  DEVICE static int place_of(int query) { return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2; }
};

// What the launches share. Each head's queries are in groups, of as many as one step takes.
struct GradientWork {
  QueryNotes* notes;
  float* sums;    // the queries' gradients, in pieces of 64 by 64 as wgmma leaves them
  int* counters;  // the first is of the tiles that are taken
  int batches, heads, queries, groups;
  float scale;
  Dropout dropout;

  // Of the tiles that have added to the rows of this warp.
  DEVICE int& added(int group, int warp) const { return counters[1 + 5 * group + warp]; }
  // Whether a query's notes are not finite, which then reaches the gradients of hidden keys too.
  DEVICE int& is_spoilt(int group) const { return counters[5 + 5 * group]; }
};

template <class Form>
struct GradientProblem {
  GradientWork work;
  int keys, heads_per_key;
  int heads_per_tile;  // divides heads_per_key; a tile's sums run over that many
  int is_ordered;      // the tiles add to a query's gradient in the order of their keys
  typename Form::Element* key_gradient;
  Strides key_strides;
  typename Form::Element* value_gradient;
  Strides value_strides;
  MaskTensor<typename Form::MaskValue> mask;
};

template <class Form>
DEVICE float scale_of_slopes(const GradientWork& work) {
  return Form::kIsVast ? work.scale : 1;
}

template <class Form>
DEVICE float scale_of_sums(const GradientWork& work) {
  return Form::kIsVast ? 1 : work.scale;
}

struct KeyTile {
  int batch, head;  // among the gradients' heads
  int first;        // negative after the last tile
};

struct alignas(16) GradientStep {
  int head, query;
  int group;
  short is_last, block;  // the second is its entry in the mask's map
};

template <class Form>
struct GradientMemory {
  static constexpr int kSlabs = Form::kHead / 64;
  u8 keys[2][kSlabs][kTileKeys][128];
  u8 values[Form::kValueBuffers][kSlabs][kTileKeys][128];
  u8 queries[Form::kStages][kSlabs][kStepQueries][128];
  u8 gradients[Form::kStages][kSlabs][kStepQueries][128];  // of the results
  u8 slopes[kSlopeBuffers][kTileKeys][128];
  float sums[4][1024];  // on their way to memory, by warp
  QueryNotes notes[Form::kStages];
  GradientStep steps[Form::kStages], sloped_steps[kSlopeBuffers];
  KeyTile tiles[2];
  Ring<2> key_ring;
  Ring<Form::kValueBuffers> value_ring;
  Ring<Form::kStages> ring;
  Ring<kSlopeBuffers> slope_ring;
};

// Tiles of one head go out close together, so that they find its queries in L2, and earlier keys go first. Causal ones
// are then ever shorter, over enough heads at a time for the short ones to fill the gaps that the long ones leave.
template <class Form>
DEVICE KeyTile take_tile(const GradientProblem<Form>& problem) {
  const u32 per_head = (problem.keys + kTileKeys - 1) / kTileKeys, heads = problem.work.heads / problem.heads_per_tile;
  const u32 all_heads = problem.work.batches * heads,
            taken = uniform(threadIdx.x % 32 == 0 ? atomicAdd(problem.work.counters, 1) : 0);
  if (taken >= all_heads * per_head) return {0, 0, -1};
  const u32 together = Form::kCausal || problem.is_ordered ? (2 * gridDim.x + per_head - 1) / per_head : 1;
  const u32 left = all_heads * per_head - 1 - taken, rank = left % (together * per_head);
  const u32 first_head = left / (together * per_head) * together, count = min(together, all_heads - first_head);
  const u32 head = first_head + rank % count;
  return {int(head / heads), int(head % heads), int(per_head - 1 - rank / count) * kTileKeys};
}

// Which of a head's groups of queries a tile takes in a turn, from among those after the first `skipped`. Tiles that
// run side by side start at different ones, or they would all add to the same sums at once. In order, all start at the
// last.
template <class Form>
DEVICE int place_of_step(const GradientProblem<Form>& problem, const KeyTile& tile, int turn, int skipped) {
  const int groups = problem.work.groups;
  if (problem.is_ordered) return groups - 1 - turn;
  return Form::kCausal ? skipped + turn : rest(tile.first / kStepQueries + turn, groups);
}

template <class Form>
DEVICE void load_for_gradients(const TensorMap& q, const TensorMap& k, const TensorMap& v, const TensorMap& gradient,
                               const GradientProblem<Form>& problem) {
  using Memory = GradientMemory<Form>;
  auto& memory = block_memory<Memory>();
  const GradientWork& work = problem.work;
  Cursor<2> key_at;
  Cursor<Form::kValueBuffers> value_at;
  Cursor<Form::kStages> at;
  const bool leads = threadIdx.x % 32 == 0;
  const auto load_slabs = [](auto& slabs, Barrier& landed, const TensorMap& map, int position, int head, int batch) {
    for (int slab = 0; slab < Memory::kSlabs; ++slab)
      load_tile(slabs[slab], landed, map, 64 * slab, position, head, batch);
  };
  for (;; key_at.advance(), value_at.advance()) {
    memory.key_ring.wait_until_empty(key_at);
    const KeyTile tile = take_tile(problem);
    if (leads) memory.tiles[key_at.slot] = tile;
    if (tile.first < 0) break;
    const int first_head = tile.head * problem.heads_per_tile, key_head = u32(first_head) / problem.heads_per_key;
    if (leads)
      load_slabs(memory.keys[key_at.slot], memory.key_ring.claim(key_at, sizeof(memory.keys[0])), k, tile.first,
                 key_head, tile.batch);
    __syncwarp();
    const int skipped = Form::kCausal ? min(tile.first / kStepQueries, work.groups - 1) : 0;
    const int steps = (work.groups - skipped) * problem.heads_per_tile;
    bool has_values = false;
    // Each lane works out one step, and loads for it in its turn.
    for (int number = threadIdx.x % 32; __any_sync(kAllLanes, number < steps); number += 32) {
      const int head = first_head + rest(number, problem.heads_per_tile);
      const int place = place_of_step(problem, tile, quotient(number, problem.heads_per_tile), skipped);
      GradientStep step{head, place * kStepQueries, (tile.batch * work.heads + head) * work.groups + place,
                        number + 1 == steps, kShowsSome};
      bool is_needed = number < steps;
      if (Form::kMasked && is_needed) {
        step.block = problem.mask.block_at(tile.batch, head, step.query, tile.first);
        // The last step is never skipped, so that every tile has one.
        is_needed = (step.block & kShowsSome) | work.is_spoilt(step.group) | step.is_last | problem.is_ordered;
      }
      for (u32 lanes = __ballot_sync(kAllLanes, is_needed); lanes != 0; lanes &= lanes - 1) {
        if (threadIdx.x % 32 + 1 == __ffs(lanes)) {
          memory.ring.wait_until_empty(at);
          memory.steps[at.slot] = step;
          Barrier& landed = memory.ring.full[at.slot];
          arrive_expecting(landed, 2 * sizeof(memory.queries[0]) + sizeof(memory.notes[0]));
          load_slabs(memory.queries[at.slot], landed, q, step.query, head, tile.batch);
          load_slabs(memory.gradients[at.slot], landed, gradient, step.query, head, tile.batch);
          load_bytes(&memory.notes[at.slot], landed, work.notes + step.group, sizeof(memory.notes[0]));
          // Only now, as their buffer may be in use until the last tile ends.
          if (!has_values)
            load_slabs(memory.values[value_at.slot], memory.value_ring.claim(value_at, sizeof(memory.values[0])), v,
                       tile.first, key_head, tile.batch);
        }
        __syncwarp();
        at.advance();
        has_values = true;
      }
    }
  }
  if (leads) arrive(memory.key_ring.full[key_at.slot]);
}

// Element i of a thread's fragment is for its key i / 2 % 2, and for its query i / 4 * 8 + i % 2.
// This is its bit in what `hidden_in` gives.
DEVICE int bit_of(int i) { return i / 4 % 4 * 8 + i / 2 % 2 * 4 + i / 16 * 2 + i % 2; }

template <class Form>
DEVICE u32 hidden_in(const GradientProblem<Form>& problem, const KeyTile& tile, const GradientStep& step,
                     int first_row) {
  if (!Form::kMasked || (step.block & (kChangesSome | kBiasesSome)) != kChangesSome) return 0;
  u32 bits = 0;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Pack<u32, 2> words =
        problem.mask.hidden_queries(tile.batch, step.head, step.query, tile.first + first_row + 8 * row);
    for (int half = 0; half < 2; ++half)
      bits |= (words[half] >> threadIdx.x % 4 * 2 & 0x03030303) << (4 * row + 2 * half);
  }
  return bits;
}

template <class Form>
DEVICE void weigh_again(const GradientProblem<Form>& problem, const KeyTile& tile, const GradientStep& step,
                        const QueryNotes& notes, int first_row, u32 hidden, float (&scores)[kStepQueries / 2]) {
  const int key = tile.first + first_row, query = step.query + threadIdx.x % 4 * 2;
  const auto for_each_score = [&](auto exponent) {
#pragma unroll
    for (int i = 0; i < kStepQueries / 2; i += 8) {
      const auto shifts = reinterpret_cast<const Pack<float, 4>*>(notes.shift)[i / 2 + threadIdx.x % 4];
#pragma unroll
      for (int j = i; j < i + 8; ++j) scores[j] = fast_exp2(exponent(j, shifts[j / 4 % 2 * 2 + j % 2]));
    }
  };
  const float scale = problem.work.scale, rate = scale * kLog2OfE;
  if (Form::kMasked && hidden != 0) {
#pragma unroll
    for (int i = 0; i < kStepQueries / 2; ++i) {
      if (hidden >> bit_of(i) & 1) scores[i] -= infinity();
    }
  }
  bool is_biased = false;
  if constexpr (sizeof(typename Form::MaskValue) > 1) {
    if ((is_biased = step.block & kBiasesSome)) {
      const i64 block = problem.mask.block_number(tile.batch, step.head, step.query, tile.first);
      for_each_score([&](int i, float shift) {
        const float bias = widen(problem.mask.template run_of<2 * kWarpgroup>(block, i / 8)[i % 8]);
        return (fmaf(scores[i], scale, bias) - shift) * kLog2OfE;
      });
    }
  }
  if (!is_biased)
    for_each_score(
        [&](int i, float shift) { return fmaf(scores[i], rate, Form::kMasked ? -shift * kLog2OfE : -shift); });
  const int last_key = uniform(key) + 15;
  if (last_key < problem.keys && (!Form::kCausal || last_key <= step.query)) return;
  const auto begin_for = [&](int at) { return at >= problem.keys ? kStepQueries : (Form::kCausal ? at - query : 0); };
  const int begins[2] = {begin_for(key), begin_for(key + 8)};
#pragma unroll
  for (int i = 0; i < kStepQueries / 2; ++i) scores[i] = i / 4 * 8 + i % 2 >= begins[i / 2 % 2] ? scores[i] : 0;
}

template <class Form>
DEVICE void sum_for_keys(int warpgroup, const GradientProblem<Form>& problem) {
  using Element = typename Form::Element;
  constexpr int kHead = Form::kHead;
  auto& memory = block_memory<GradientMemory<Form>>();
  const int lane = threadIdx.x % 32, warp_row = warp_number() * 16, first_row = warp_row + lane / 4;
  Cursor<2> key_at;
  Cursor<Form::kValueBuffers> value_at;
  Cursor<Form::kStages> at;
  Cursor<kSlopeBuffers> slope_at;
  float key_sums[kHead / 2], value_sums[kHead / 2];
  u32 keys[kHead / 4], values[kHead / 4];

  const auto hold = [&](auto& held, const auto& slabs) {
#pragma unroll
    for (int i = 0; i < kHead / 4; ++i) {
      const u8* row = slabs[i / 16][first_row + i % 2 * 8];
      held[i] = *reinterpret_cast<const u32*>(row + (i / 2 % 8 ^ lane / 4) * 16 + lane % 4 * 4);
    }
    pin(held);
  };
  // A row for each key, and a column for each query.
  const auto start_by_keys = [&](auto& products, const auto& held, const auto& slabs, const void* by_query) {
    const u64 a = tile_at(slabs[0][warpgroup * 64]), b = tile_at(by_query);
    begin_products();
#pragma unroll
    for (int step = 0; step < (Form::kDepth + 15) / 16; ++step) {
      const u64 columns = b + step / 4 * kStepQueries * 8 + step % 4 * 2;
      if constexpr (!Form::kIsWide) {
        Form::by_keys(products, held + 4 * step, columns, step > 0);
      } else {
        Form::by_keys(products, a + step / 4 * kTileKeys * 8 + step % 4 * 2, columns, step > 0);
      }
    }
    commit_products();
  };
  const auto start_by_queries = [&](auto& sums, const auto& factors, const void* by_query, bool adds) {
    const u64 b = tile_at(by_query, kStepQueries * 128);
    begin_products();
#pragma unroll
    for (int step = 0; step < kStepQueries / 16; ++step)
      Form::by_queries(sums, factors + 4 * step, b + step * 128, adds || step > 0);
    commit_products();
  };

  for (;; key_at.advance(), value_at.advance()) {
    memory.key_ring.wait_until_full(key_at);
    const KeyTile& tile = memory.tiles[key_at.slot];
    if (uniform(tile.first) < 0) return;
    memory.value_ring.wait_until_full(value_at);
    if constexpr (!Form::kIsWide) hold(keys, memory.keys[key_at.slot]), hold(values, memory.values[value_at.slot]);
    for (bool adds = false, is_last = false; !is_last; adds = true, at.advance(), slope_at.advance()) {
      float scores[kStepQueries / 2], changes[kStepQueries / 2];  // the second are the weights' gradients
      u32 weights[kStepQueries / 4], slopes[kStepQueries / 4];
      const GradientStep& step = memory.steps[at.slot];
      const QueryNotes& notes = memory.notes[at.slot];
      const auto start_changes = [&] {
        start_by_keys(changes, values, memory.values[value_at.slot], memory.gradients[at.slot]);
      };
      const auto start_value_sums = [&] {
        pin(weights);
        start_by_queries(value_sums, weights, memory.gradients[at.slot], adds);
      };
      memory.ring.wait_until_full(at);
      start_by_keys(scores, keys, memory.keys[key_at.slot], memory.queries[at.slot]);
      if constexpr (!Form::kIsWide) start_changes();
      const u32 hidden = hidden_in(problem, tile, step, first_row);
      DroppedByKey dropped;
      if constexpr (Form::kDrops)
        dropped.draw(problem.work.dropout, tile.batch * problem.work.heads + step.head, step.query,
                     tile.first + warp_row);
      const auto kept = [&](int i, float value) { return Form::kDrops && dropped.has(i) ? 0 : value; };
      wait_for_products<!Form::kIsWide>();
      pin(scores);
      weigh_again(problem, tile, step, notes, first_row, hidden, scores);
#pragma unroll
      for (int i = 0; i < kStepQueries / 2; i += 2) weights[i / 2] = narrow_pair(Element{}, scores[i], scores[i + 1]);
      if constexpr (Form::kIsWide) {
        pin(weights);
        start_changes();
      } else {
        pin(scores);
      }
      if constexpr (!Form::kDrops) start_value_sums();
      wait_for_products<!Form::kDrops>();
      pin(changes);
      is_last = uniform(step.is_last);
      if (is_last) memory.value_ring.release(value_at);
#pragma unroll
      for (int i = 0; i < kStepQueries / 2; i += 8) {
        const auto means = reinterpret_cast<const Pack<float, 4>*>(notes.mean)[i / 2 + lane % 4];
        const auto slope = [&](int j) {
          return scores[j] *
                 fmaf(kept(j, changes[j]), scale_of_slopes<Form>(problem.work), -means[j / 4 % 2 * 2 + j % 2]);
        };
#pragma unroll
        for (int j = i; j < i + 8; j += 2) {
          if constexpr (Form::kIsWide) widen_pair(Element{}, weights[j / 2], scores[j], scores[j + 1]);
          slopes[j / 2] = narrow_pair(Element{}, slope(j), slope(j + 1));
          if constexpr (Form::kDrops)
            weights[j / 2] = narrow_pair(Element{}, kept(j, scores[j]), kept(j + 1, scores[j + 1]));
        }
      }
      pin(slopes);
      if constexpr (Form::kDrops) start_value_sums();
      start_by_queries(key_sums, slopes, memory.queries[at.slot], adds);
      memory.slope_ring.wait_until_empty(slope_at);
#pragma unroll
      for (int i = 0; i < kStepQueries / 16; ++i) {
        u8* row = memory.slopes[slope_at.slot][warp_row + lane % 16];
        store_matrices(row + ((2 * i + lane / 16) ^ lane % 8) * 16, slopes + 4 * i);
      }
      if (threadIdx.x == 0) memory.sloped_steps[slope_at.slot] = step;
      publish_to_tensor_cores();
      __syncwarp();
      if (lane == 0) arrive(memory.slope_ring.full[slope_at.slot]);
      wait_for_products<0>();
      memory.ring.release(at);
    }
    pin(key_sums), pin(value_sums);
    const KeyTile done = tile;
    __syncwarp();
    memory.key_ring.release(key_at);
    const float boost = Form::kDrops ? 1 / problem.work.dropout.kept_share : 1;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = done.first + first_row + 8 * row;
      store_row<Form::kDepth>(problem.value_gradient + problem.value_strides.at(done.batch, done.head, key),
                              key < problem.keys, value_sums, row, boost);
      store_row<Form::kDepth>(problem.key_gradient + problem.key_strides.at(done.batch, done.head, key),
                              key < problem.keys, key_sums, row, boost * scale_of_sums<Form>(problem.work));
    }
  }
}

// A warp's 1024 sums of a piece. Each lane has four of every 128.
template <class Form>
DEVICE float* sums_of(const GradientWork& work, int group, int slab) {
  return work.sums + ((i64(group) * (Form::kHead / 64) + slab) * 4 + warp_number() % 4) * 1024;
}

template <class Form>
DEVICE void sum_for_queries(const GradientWork& work, bool is_ordered) {
  using Memory = GradientMemory<Form>;
  auto& memory = block_memory<Memory>();
  const int lane = threadIdx.x % 32, warp = warp_number() % 4;
  Cursor<kSlopeBuffers> at;
  for (Cursor<2> key_at;; key_at.advance()) {
    memory.key_ring.wait_until_full(key_at);
    const int first_key = uniform(memory.tiles[key_at.slot].first);
    if (first_key < 0) return wait_until_added();
    for (bool is_last = false; !is_last; at.advance()) {
      memory.slope_ring.wait_until_full(at);
      const int group = uniform(memory.sloped_steps[at.slot].group);
      is_last = uniform(memory.sloped_steps[at.slot].is_last);
#pragma unroll
      for (int slab = 0; slab < Memory::kSlabs; ++slab) {
        const u64 a = tile_at(memory.slopes[at.slot]), b = tile_at(memory.keys[key_at.slot][slab]);
        float sums[32];
        begin_products();
#pragma unroll
        for (int step = 0; step < kTileKeys / 16; ++step)
          Form::for_queries(sums, a + step * 128, b + step * 128, step > 0);
        commit_products();
        if (is_ordered && slab == 0) wait_for_count(&work.added(group, warp), first_key / kTileKeys);
        wait_for_products<0>();
        pin(sums);
        if (slab + 1 == Memory::kSlabs) {
          memory.slope_ring.release(at);
          if (is_last) memory.key_ring.release(key_at);
        }
        wait_until_read();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 32; i += 4)
          store(memory.sums[warp] + 32 * i + 4 * lane, Pack<float, 4>{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        publish_to_tensor_cores();
        __syncwarp();
        float* to = sums_of<Form>(work, group, slab);
        if (lane == 0) start_adding(to, memory.sums[warp], sizeof(memory.sums[0]));
      }
      if (is_ordered && lane == 0) wait_until_added(), count_up(&work.added(group, warp));
      __syncwarp();
    }
  }
}

// 512 threads.
template <class Form>
DEVICE void attention_backward(const TensorMap& q, const TensorMap& k, const TensorMap& v, const TensorMap& gradient,
                               const GradientProblem<Form>& problem) {
  auto& memory = block_memory<GradientMemory<Form>>();
  static_assert(sizeof(memory) <= Form::kSharedBytes);
  if (threadIdx.x == 0) {
    memory.key_ring.open(1, 12);
    memory.value_ring.open(1, 8);
    memory.ring.open(1, 8);
    memory.slope_ring.open(8, 4);
    publish_barriers();
  }
  __syncthreads();
  const int warpgroup = warp_number() / 4;
  if (warpgroup == 3) {
    give_up_registers<32>();
    if (warp_number() == 12) load_for_gradients(q, k, v, gradient, problem);
  } else if (warpgroup == 2) {
    give_up_registers<64>();
    sum_for_queries<Form>(problem.work, problem.is_ordered);
  } else {
    claim_registers<208>();
    sum_for_keys(warpgroup, problem);
  }
}

// The group of queries of a block of the two short launches. A position's heads are often neighbours in memory, so
// they go out together.
struct QueryGroup {
  int batch, head, first, number;
  DEVICE explicit QueryGroup(const GradientWork& work)
      : batch(blockIdx.x / work.heads / work.groups),
        head(blockIdx.x % work.heads),
        first(blockIdx.x / work.heads % work.groups * kStepQueries),
        number((batch * work.heads + head) * work.groups + first / kStepQueries) {}
};

// 256 threads for each group of queries. It takes their notes, and clears their sums and counters. The gradient of the
// log-sum-exp may be null.
template <class Form, class Element>
DEVICE void prepare_gradients(const GradientWork& work, const Element* out, Strides out_strides,
                              const Element* gradient, Strides strides, const float* log_sum_exp,
                              const float* its_gradient) {
  const auto [batch, head, first, group] = QueryGroup(work);
  const int line = batch * work.heads + head, row = threadIdx.x / 4, query = first + row;
  const bool is_inside = query < work.queries;
  float mean = 0, shift = is_inside ? log_sum_exp[i64(line) * work.queries + query] : infinity();
#pragma unroll
  for (int i = 0; i < Form::kHead / 32; ++i) {
    const int column = 32 * i + threadIdx.x % 4 * 8;
    if (!is_inside || column >= Form::kDepth) continue;
    const auto a = load<8>(out + out_strides.at(batch, head, query) + column);
    const auto b = load<8>(gradient + strides.at(batch, head, query) + column);
#pragma unroll
    for (int j = 0; j < 8; ++j) mean = fmaf(widen(a[j]), widen(b[j]), mean);
  }
#pragma unroll
  for (int i = 0; i < Form::kHead / 16; ++i)
    store(work.sums + i64(group) * 64 * Form::kHead + 1024 * i + 4 * threadIdx.x, Pack<float, 4>{});
  if (threadIdx.x < 4) work.added(group, threadIdx.x) = 0;
  if (threadIdx.x == 0 && blockIdx.x == 0) work.counters[0] = 0;
  mean = lanes_sum<4>(mean);
  if constexpr (Form::kMasked) {
    const bool is_spoilt = __syncthreads_or(!(fabsf(mean) < infinity()));
    if (threadIdx.x == 0) work.is_spoilt(group) = is_spoilt;
  }
  if (threadIdx.x % 4 != 0) return;
  if (its_gradient != nullptr && is_inside) mean -= its_gradient[i64(line) * work.queries + query];
  if (shift == -infinity()) shift = infinity();  // a query that sees no key weighs none
  // In powers of two, but where a huge bias could make that overflow.
  work.notes[group].shift[QueryNotes::place_of(row)] = Form::kMasked ? shift : shift * kLog2OfE;
  work.notes[group].mean[QueryNotes::place_of(row)] = mean * work.dropout.kept_share * scale_of_slopes<Form>(work);
}

// 128 threads for each group of queries. It rounds their gradients.
template <class Form, class Element>
DEVICE void finish_gradients(const GradientWork& work, Element* query_gradient, Strides strides) {
  const auto [batch, head, first, group] = QueryGroup(work);
  float sums[Form::kHead / 2];
#pragma unroll
  for (int i = 0; i < Form::kHead / 2; i += 4) {
    const Pack<float, 4> four = load<4>(sums_of<Form>(work, group, i / 32) + i % 32 * 32 + threadIdx.x % 32 * 4);
    for (int j = 0; j < 4; ++j) sums[i + j] = four[j];
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;
    store_row<Form::kDepth>(query_gradient + strides.at(batch, head, query), query < work.queries, sums, row,
                            scale_of_sums<Form>(work) / work.dropout.kept_share);
  }
}
