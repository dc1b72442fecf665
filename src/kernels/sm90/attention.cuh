// Attention, forward only. One thread loads tiles, and two warpgroups take 64 queries each. A warpgroup computes one
// block's softmax while the tensor cores apply the block before to the values, and then give the other warpgroup its
// turn. A persistent block runs all its tiles through that one pipeline, which therefore never drains between them.
//
// A Form has: Element, kDepth (of queries and keys), kColumns (of values), kHead (which TMA fills both up to with
// zeros), kKeys (in a block), kQueryBuffers, kStages, kHoldsQueries (in registers), and the products `scores` and
// `weigh`. These say which keys a query sees. Blocks that no query of a tile sees are skipped.
//   kCausal, kWindowed  it sees none after `diagonal` ahead of it, or none before `window` behind it
//   kHidesKeys          nor those that the Problem's `hides(batch, head, key)`, as padding does
//   kWeighsHidden       hidden scores are finite, so a query that sees no key weighs them all
//   kZeroesEmptyRows    a query whose scores are all minus infinity gives zeros, and not NaN
//
// With kChangesScores, the Problem's `score(batch, head, query, key, products)` gives the scores of two neighbouring
// keys that are seen, in place of `scale`. It serves where the keys that the Problem `shows` are one run, and it hides
// the rest. Any other tile is irregular, and takes `masked_score`, which applies all masks itself.
#pragma once

#include "hopper.cuh"

constexpr int kQueries = 128;
constexpr int kTilesAhead = 4;

struct AttentionSizes {
  int batches, heads, queries, keys;
  int heads_per_key;
  int diagonal;  // causal: query i sees the keys up to i + diagonal, which is not negative
  int window;    // windowed: it sees those from i - window on, which is not negative
  float scale;   // positive
  i64 batch_stride, head_stride, query_stride;  // of the output
};

struct QueryTile {
  int batch, head, first;
  int begin, end;  // of the keys that matter to it
  int blocks;      // of keys, from `begin` rounded down to an even key; none after the last tile
  int is_irregular;
};

template <class Form>
constexpr bool kMayBeIrregular = Form::kHidesKeys || (Form::kWindowed && Form::kWeighsHidden);

template <class Form>
DEVICE int first_key(const QueryTile& tile) {
  return Form::kHidesKeys || Form::kWindowed ? tile.begin & ~1 : 0;
}

// This block's tile for a turn. Causal tiles go out in pairs, a long and a short one, so all blocks get equal work.
template <class Form>
DEVICE bool find_tile(const AttentionSizes& sizes, u32 turn, QueryTile& tile) {
  const u32 per_head = (sizes.queries + kQueries - 1) / kQueries;
  const u32 tiles = per_head * sizes.heads * sizes.batches;
  const bool in_pairs = Form::kCausal && tiles > gridDim.x;
  const u32 index = in_pairs ? (turn / 2 * gridDim.x + blockIdx.x) * 2 + turn % 2 : turn * gridDim.x + blockIdx.x;
  if (index >= tiles) return false;
  const u32 head = index / per_head, rank = index % per_head;
  tile.batch = head / sizes.heads;
  tile.head = head % sizes.heads;
  tile.first = (rank % 2 ? rank / 2 : per_head - 1 - rank / 2) * kQueries;
  return true;
}

// A whole warp finds the keys that matter to a tile.
template <class Form, class Problem>
DEVICE void find_keys(const Problem& problem, const AttentionSizes& sizes, QueryTile& tile) {
  const auto begin_for = [&](int query) { return Form::kWindowed ? max(query - sizes.window, 0) : 0; };
  const auto end_for = [&](int query) {
    return Form::kCausal ? min(query + sizes.diagonal + 1, sizes.keys) : sizes.keys;
  };
  const int last = min(tile.first + kQueries, sizes.queries) - 1;
  int begin = begin_for(tile.first), end = end_for(last);
  bool is_irregular = false;
  if constexpr (Form::kHidesKeys) {
    int low = end, high = 0, shown = 0;
#pragma unroll 4
    for (int key = begin + threadIdx.x % 32; key < end; key += 32) {
      const bool is_hidden = problem.hides(tile.batch, tile.head, key);
      low = is_hidden ? low : min(low, key);
      high = is_hidden ? high : key + 1;
      shown += problem.shows(tile.batch, tile.head, key);
    }
    begin = -lanes_max<32>(-low), end = lanes_max<32>(high);
    is_irregular = lanes_sum<32>(shown) < end - begin;
  }
  const bool all_see_keys = begin < end_for(tile.first) && begin_for(last) < end && !(Form::kWindowed && is_irregular);
  if (Form::kWeighsHidden && !all_see_keys) begin = 0, end = sizes.keys, is_irregular = true;
  if (begin >= end) begin = end = 0;
  tile.begin = begin, tile.end = end, tile.is_irregular = is_irregular;
  tile.blocks = max((end - first_key<Form>(tile) + Form::kKeys - 1) / Form::kKeys, 1);
}

template <class Form>
struct AttentionMemory {
  static constexpr int kSlabs = Form::kHead / 64;
  u8 queries[Form::kQueryBuffers][kSlabs][kQueries][128];
  u8 blocks[Form::kStages][kSlabs][Form::kKeys][128];  // keys 0, keys 1, values 0, keys 2, values 1, ...
  Ring<Form::kQueryBuffers> query_ring;
  Ring<Form::kStages> ring;
  Ring<kTilesAhead> tile_ring;
  QueryTile tiles[kTilesAhead];
};

// One warp goes ahead of the others, and tells them their tiles.
template <class Form, class Problem>
DEVICE void plan_attention(const Problem& problem, const AttentionSizes& sizes) {
  auto& memory = block_memory<AttentionMemory<Form>>();
  Cursor<kTilesAhead> at;
  for (u32 turn = 0;; ++turn, at.advance()) {
    QueryTile tile = {};
    if (find_tile<Form>(sizes, turn, tile)) find_keys<Form>(problem, sizes, tile);
    if (threadIdx.x % 32 == 0) {
      memory.tile_ring.wait_until_empty(at);
      memory.tiles[at.slot] = tile;
      arrive(memory.tile_ring.full[at.slot]);
    }
    __syncwarp();
    if (tile.blocks == 0) return;
  }
}

template <class Form>
DEVICE void load_attention(const TensorMap& q, const TensorMap& k, const TensorMap& v, const AttentionSizes& sizes) {
  using Memory = AttentionMemory<Form>;
  auto& memory = block_memory<Memory>();
  Cursor<Form::kQueryBuffers> query_at;
  Cursor<Form::kStages> at;
  const auto load_block = [&](const TensorMap& map, int key, int head, int batch) {
    Barrier& landed = memory.ring.claim(at, sizeof(memory.blocks[0]));
    for (int slab = 0; slab < Memory::kSlabs; ++slab) {
      load_tile(memory.blocks[at.slot][slab], landed, map, 64 * slab, key, head, batch);
    }
    at.advance();
  };
  int owed_key = -1, owed_head = 0, owed_batch = 0;
  Cursor<kTilesAhead> next_at;
  for (;; next_at.advance()) {
    memory.tile_ring.wait_until_full(next_at);
    const QueryTile tile = memory.tiles[next_at.slot];
    memory.tile_ring.release(next_at);
    if (tile.blocks == 0) break;
    Barrier& landed = memory.query_ring.claim(query_at, sizeof(memory.queries[0]));
    for (int slab = 0; slab < Memory::kSlabs; ++slab) {
      load_tile(memory.queries[query_at.slot][slab], landed, q, 64 * slab, tile.first, tile.head, tile.batch);
    }
    query_at.advance();
    const int head = tile.head / sizes.heads_per_key;
    for (int block = 0, key = first_key<Form>(tile); block < tile.blocks; ++block, key += Form::kKeys) {
      load_block(k, key, head, tile.batch);
      if (owed_key >= 0) load_block(v, owed_key, owed_head, owed_batch);
      owed_key = key, owed_head = head, owed_batch = tile.batch;
    }
  }
  if (owed_key >= 0) load_block(v, owed_key, owed_head, owed_batch);
}

// The running softmax of a thread's two rows. Element i of a fragment is in row i / 2 % 2.
struct Softmax {
  static constexpr float kLog2E = 1.44269504f;
  float peak[2] = {-infinity(), -infinity()};  // before scaling
  float sum[2] = {0, 0};                       // of this thread's columns

  // Weights are powers of two, of a score times this rate, less the peak times it. Only the second product is rounded,
  // and among huge scores its error would overflow. So there the rate is cut to a power of two, which rounds nothing;
  // scores that differ at all are then far apart at either rate.
  DEVICE static float rate_at(float top, float scale) {
    const float rate = scale * kLog2E;
    return fabsf(top) * rate < 0x1p26f ? rate : __uint_as_float(__float_as_uint(rate) & 0xff800000);
  }

  // Turns scores into weights, and gives what the earlier blocks' results must be multiplied by.
  template <int N>
  DEVICE Pack<float, 2> absorb(float (&scores)[N], float scale) {
    Pack<float, 2> fade;
    float rate[2], shift[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float top = fmaxf(peak[row], lanes_max<4>(fmaxf(even, odd)));
      rate[row] = rate_at(top, scale);
      shift[row] = top == -infinity() ? 0 : __fmul_rn(top, rate[row]);
      fade[row] = fast_exp2(__fmul_rn(peak[row], rate[row]) - shift[row]);
      peak[row] = top;
      sum[row] *= fade[row];
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
      sum[i / 2 % 2] += scores[i] = fast_exp2(fmaf(scores[i], rate[i / 2 % 2], -shift[i / 2 % 2]));
    return fade;
  }

  // `total` is the row's sum over all its threads.
  DEVICE float log_sum_exp(int row, float total, float scale) const {
    const float rate = rate_at(peak[row], scale), excess = fmaf(peak[row], rate, -__fmul_rn(peak[row], rate));
    return peak[row] == -infinity() ? peak[row] : peak[row] * scale + (__log2f(total) - excess) * (1 / kLog2E);
  }
};

// Turns a thread's products for one block of keys into scores, but for the factor that it returns.
template <class Form, class Problem>
DEVICE float score_block(const Problem& problem, const AttentionSizes& sizes, const QueryTile& tile, int block,
                         int warpgroup, int first_row, float (&scores)[Form::kKeys / 2]) {
  constexpr int kKeys = Form::kKeys;
  const int key = first_key<Form>(tile) + block * kKeys, my_key = key + threadIdx.x % 4 * 2;
  const auto change = [&](auto score) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      const int query = min(tile.first + first_row + i / 2 % 2 * 8, sizes.queries - 1);
      const Pack<float, 2> pair =
          score(tile.batch, tile.head, query, my_key + i / 4 * 8, Pack<float, 2>{scores[i], scores[i + 1]});
      scores[i] = pair[0], scores[i + 1] = pair[1];
    }
  };
  const bool is_irregular = kMayBeIrregular<Form> && tile.is_irregular;
  if constexpr (kMayBeIrregular<Form>) {
    if (is_irregular) change([&](auto... at) { return problem.masked_score(at...); });
  }
  if constexpr (Form::kChangesScores) {
    if (!is_irregular) change([&](auto... at) { return problem.score(at...); });
  }
  const auto end_for = [&](int row) {
    const int end = Form::kHidesKeys ? tile.end : sizes.keys;
    return Form::kCausal && !is_irregular ? min(end, tile.first + row + sizes.diagonal + 1) : end;
  };
  if (end_for(warpgroup * 64) < key + kKeys) {
    const int ends[2] = {end_for(first_row) - my_key, end_for(first_row + 8) - my_key};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? scores[i] : -infinity();
  }
  const auto begin_for = [&](int row) {
    return Form::kWindowed && !is_irregular ? max(tile.begin, tile.first + row - sizes.window) : tile.begin;
  };
  if ((Form::kHidesKeys || Form::kWindowed) && begin_for(warpgroup * 64 + 63) > key) {
    const int begins[2] = {begin_for(first_row) - my_key, begin_for(first_row + 8) - my_key};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = i / 4 * 8 + i % 2 >= begins[i / 2 % 2] ? scores[i] : -infinity();
  }
  return Form::kChangesScores || is_irregular ? 1 : sizes.scale;
}

template <class Form, class Problem>
DEVICE void attend(int warpgroup, const Problem& problem, typename Form::Element* out, float* log_sum_exp,
                   const AttentionSizes& sizes) {
  using Element = typename Form::Element;
  constexpr int kKeys = Form::kKeys, kHead = Form::kHead;
  auto& memory = block_memory<AttentionMemory<Form>>();
  const int lane = threadIdx.x % 32;
  const int first_row = warpgroup * 64 + threadIdx.x / 32 % 4 * 16 + lane / 4;
  const Turns turns(warpgroup);
  Cursor<Form::kQueryBuffers> query_at;
  Cursor<Form::kStages> at, freed;
  float scores[kKeys / 2], result[kHead / 2];
  u32 weights[kKeys / 4], queries[kHead / 4];
  Softmax softmax;
  QueryTile tile = {};
  u32 turn = 0;
  int block = 0;

  const auto next_tile = [&] {
    Cursor<kTilesAhead> next_at;
    next_at.skip(turn++);
    memory.tile_ring.wait_until_full(next_at);
    const QueryTile& next = memory.tiles[next_at.slot];
    if (uniform(next.blocks) == 0) return false;
    tile.batch = uniform(next.batch), tile.head = uniform(next.head), tile.first = uniform(next.first);
    tile.blocks = uniform(next.blocks);
    if (Form::kHidesKeys || Form::kWindowed)
      tile.begin = uniform(next.begin), tile.end = uniform(next.end), tile.is_irregular = uniform(next.is_irregular);
    memory.query_ring.wait_until_full(query_at);
    if constexpr (Form::kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < kHead / 4; ++i) {
        const u8* row = memory.queries[query_at.slot][i / 16][first_row + i % 2 * 8];
        queries[i] = *reinterpret_cast<const u32*>(row + (i / 2 % 8 ^ lane / 4) * 16 + lane % 4 * 4);
      }
      pin(queries);
    }
    return true;
  };
  const auto start_scores = [&] {
    const u64 q = tile_at(memory.queries[query_at.slot][0][warpgroup * 64]), k = tile_at(memory.blocks[at.slot]);
    begin_products();
#pragma unroll
    for (int step = 0; step < (Form::kDepth + 15) / 16; ++step) {
      const u64 keys = k + step / 4 * kKeys * 8 + step % 4 * 2;
      if constexpr (Form::kHoldsQueries) {
        Form::scores(scores, queries + 4 * step, keys, step > 0);
      } else {
        Form::scores(scores, q + step / 4 * kQueries * 8 + step % 4 * 2, keys, step > 0);
      }
    }
    commit_products();
    at.advance();
  };
  const auto start_weighing = [&](bool adds) {
    memory.ring.wait_until_full(at);
    const u64 v = tile_at(memory.blocks[at.slot], kKeys * 128);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      Form::weigh(result, weights + 4 * step, v + step * 128, adds || step > 0);
    commit_products();
    at.advance();
  };
  const auto free_block = [&] {
    memory.ring.release(freed);
    freed.advance();
  };
  const auto absorb_scores = [&] {
    pin(scores);
    free_block();
    if (block + 1 == tile.blocks) {
      memory.query_ring.release(query_at);
      query_at.advance();
    }
    const float scale = score_block<Form>(problem, sizes, tile, block, warpgroup, first_row, scores);
    const Pack<float, 2> fade = softmax.absorb(scores, scale);
    pin(scores);
    return fade;
  };
  const auto round_weights = [&] {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights[i] = narrow_pair(Element{}, scores[2 * i], scores[2 * i + 1]);
    pin(weights);
  };
  // A tile's place is read again here, which leaves its registers free until then.
  const auto write = [&](const Softmax& last) {
    Cursor<kTilesAhead> done_at;
    done_at.skip(turn - 2);
    const QueryTile done = memory.tiles[done_at.slot];
    __syncwarp();
    memory.tile_ring.release(done_at);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = done.first + first_row + 8 * row;
      const float sum = lanes_sum<4>(last.sum[row]);
      const float inverse = Form::kZeroesEmptyRows && sum == 0 ? 0 : fast_inverse(sum);
      Element* to = out + done.batch * sizes.batch_stride + done.head * sizes.head_stride + query * sizes.query_stride;
#pragma unroll
      for (int column = 0; column < Form::kColumns; column += 32) {
        Pack<u32, 4> pairs;
#pragma unroll
        for (int j = 0, i = column / 2 + 2 * row; j < 4; ++j, i += 4) {
          pairs[j] = narrow_pair(Element{}, result[i] * inverse, result[i + 1] * inverse);
        }
        pairs = gather_columns(pairs);
        if (query < sizes.queries && (Form::kColumns % 32 == 0 || column + lane % 4 * 8 < Form::kColumns))
          store(reinterpret_cast<u32*>(to + column + lane % 4 * 8), pairs);
      }
      if (log_sum_exp != nullptr && lane % 4 == 0 && query < sizes.queries) {
        log_sum_exp[(i64(done.batch) * sizes.heads + done.head) * sizes.queries + query] =
            last.log_sum_exp(row, sum, sizes.scale);
      }
    }
  };

  if (!next_tile()) return;
  memory.ring.wait_until_full(at);
  turns.take();
  start_scores();
  turns.hand_over();
  wait_for_products<0>();
  absorb_scores();
  round_weights();
  memory.ring.wait_until_full(at);
  // One step scores the next block and weighs the last one. Those within a tile get a loop of their own.
  const auto step = [&](bool adds) {
    turns.take();
    start_scores();
    start_weighing(adds);
    turns.hand_over();
    wait_for_products<1>();
    const Pack<float, 2> fade = absorb_scores();
    memory.ring.wait_until_full(at);  // as a loop, it also keeps ptxas from moving the next wait above the softmax
    wait_for_products<0>();
    pin(result);
    free_block();
    round_weights();
    return fade;
  };
  while (true) {
    for (block = 1; block < tile.blocks; ++block) {
      const Pack<float, 2> fade = step(block > 1);
      // Far along a row its peak seldom grows.
      if (!__any_sync(kAllLanes, fade[0] != 1 || fade[1] != 1)) continue;
#pragma unroll
      for (int i = 0; i < kHead / 2; ++i) result[i] *= fade[i / 2 % 2];
      pin(result);
    }
    const bool has_weighed = tile.blocks > 1;
    const Softmax last = softmax;
    if (!next_tile()) break;
    block = 0;
    softmax = {};
    step(has_weighed);
    write(last);
  }
  start_weighing(tile.blocks > 1);
  wait_for_products<0>();
  pin(result);
  write(softmax);
}

// 384 threads. `log_sum_exp` may be null, and must be unless `scale` is all that is done to the scores.
template <class Form, class Problem>
DEVICE void attention(const Problem& problem, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                      typename Form::Element* out, float* log_sum_exp, const AttentionSizes& sizes) {
  auto& memory = block_memory<AttentionMemory<Form>>();
  static_assert(sizeof(memory) <= Form::kSharedBytes);
  if (threadIdx.x == 0) {
    memory.query_ring.open(1, 8);
    memory.ring.open(1, 8);
    memory.tile_ring.open(1, 9);
    publish_barriers();
  }
  __syncthreads();
  const int warpgroup = warp_number() / 4;
  if (warpgroup == 2) {
    give_up_registers<40>();
    if (warp_number() == 9) plan_attention<Form>(problem, sizes);
    if (threadIdx.x == 2 * kWarpgroup) load_attention<Form>(q, k, v, sizes);
  } else {
    claim_registers<232>();
    attend<Form>(warpgroup, problem, out, log_sum_exp, sizes);
  }
}
