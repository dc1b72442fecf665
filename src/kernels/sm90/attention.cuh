// Attention, going forward. One thread loads tiles, and two warpgroups take 64 queries each. A warpgroup finds one
// block's peaks while the tensor cores apply the block before to the values, and its weights while they give the other
// warpgroup its turn. A persistent block runs all its tiles through that one pipeline, which therefore never drains
// between them.
//
// A Form has: Element, kDepth (of queries and keys), kColumns (of values), kHead (which TMA fills both up to with
// zeros), kKeys (in a block), kQueryBuffers, kStages, kHoldsQueries (in registers), and the products `scores` and
// `weigh`. These say which keys a query sees. Blocks that no query of a tile sees are skipped.
//   kCausal, kWindowed  it sees none after `diagonal` ahead of it, or none before `window` behind it
//   kHidesKeys          nor those that the Problem's `hides(batch, head, key)`, as padding does
//   kLabelled           nor those whose `key_label(batch, head, key)` is not its `query_label`, as in packed documents
//   kMapped             nor those that a mask hides, whose map `block_at(batch, head, query, key)` reads
//   kWeighsHidden       hidden scores are finite, so a query that sees no key weighs them all
//   kZeroesEmptyRows    a query whose scores are all minus infinity gives zeros, and not NaN
//
// With kChangesScores, the Problem's `score(batch, head, query, key, products)` gives the scores of two neighbouring
// keys that are seen, in place of `scale`. It serves where the keys that the Problem `shows` are one run, and it hides
// the rest. Any other tile is irregular, and takes `masked_score`, which applies all masks itself. Under a map the
// Problem works on whole blocks: `bias` in a tile that has one, and elsewhere `hide`, in blocks that are partly hidden.
//
// With kDrops, the Problem has a `dropout`. kWatchesValues and kWatchesKeys report any that are not finite.
#pragma once

#include "hopper.cuh"
#include "skipping.cuh"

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
  int clear_begin, clear_end;  // of the keys that need no mask but the causal one and the window
};

template <class Form>
constexpr bool kVariesByBlock = Form::kLabelled || Form::kMapped;

template <class Form>
constexpr bool kTestsKeys = Form::kHidesKeys || kVariesByBlock<Form>;

template <class Form>
constexpr bool kMayBeIrregular = Form::kHidesKeys || Form::kMapped ||
                                 ((Form::kWindowed || Form::kLabelled) && Form::kWeighsHidden);

template <class Form>
DEVICE int first_key(const QueryTile& tile) {
  return kTestsKeys<Form> || Form::kWindowed ? tile.begin & ~1 : 0;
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

struct KeyRange {
  int begin = 1 << 30, end = 0;
  DEVICE void add(int first, int after) { begin = min(begin, first), end = after; }
  DEVICE void join_lanes() { begin = -lanes_max<32>(-begin), end = lanes_max<32>(end); }
};

// A function that gives a key's bits, as in skipping.cuh, for the tile's queries up to `last`.
template <class Form, class Problem>
DEVICE auto key_test(const Problem& problem, const QueryTile& tile, int last) {
  i64 lowest = 0, highest = 0;
  if constexpr (Form::kLabelled) {
    lowest = highest = problem.query_label(tile.batch, tile.head, last);
#pragma unroll
    for (int row = 0; row < kQueries; row += 32) {
      const i64 label = problem.query_label(tile.batch, tile.head, min(int(tile.first + row + threadIdx.x % 32), last));
      lowest = min(lowest, label), highest = max(highest, label);
    }
    lowest = ~lanes_max<32>(~lowest), highest = lanes_max<32>(highest);
  }
  return [=, &problem, &tile](int key) {
    if constexpr (Form::kMapped)
      return problem.block_at(tile.batch, tile.head, tile.first, key) |
             problem.block_at(tile.batch, tile.head, last, key);
    bool is_seen = true, is_biased = false, is_alike = true;
    if constexpr (Form::kHidesKeys)
      is_seen = !problem.hides(tile.batch, tile.head, key), is_biased = !problem.shows(tile.batch, tile.head, key);
    if constexpr (Form::kLabelled) {
      const i64 label = problem.key_label(tile.batch, tile.head, key);
      is_seen &= lowest <= label && label <= highest, is_alike = lowest == label && label == highest;
    }
    return is_seen * kShowsSome + !is_alike * kChangesSome + is_biased * kBiasesSome;
  };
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
  if constexpr (kTestsKeys<Form>) {
    constexpr int kRun = Form::kMapped ? kMappedKeys : 1;
    const auto test = key_test<Form>(problem, tile, last);
    KeyRange seen, clear;
    int plain = 0, clear_count = 0;
#pragma unroll(Form::kMapped ? 1 : 4)
    for (int key = begin + threadIdx.x % 32 * kRun; key < end; key += 32 * kRun) {
      const int found = test(key), after = min(key + kRun, end);
      if (found & kShowsSome) seen.add(key, after), plain += !(found & kBiasesSome);
      if (kVariesByBlock<Form> && !(found & kChangesSome)) clear.add(key, after), clear_count += after - key;
      is_irregular |= Form::kMapped && (found & kBiasesSome);
    }
    seen.join_lanes(), clear.join_lanes();
    begin = seen.begin, end = seen.end;
    is_irregular = __any_sync(kAllLanes, is_irregular) || (Form::kHidesKeys && lanes_sum<32>(plain) < end - begin);
    if (lanes_sum<32>(clear_count) < clear.end - clear.begin) clear = {};
    tile.clear_begin = clear.begin == begin ? 0 : clear.begin;
    tile.clear_end = clear.end == end ? end + Form::kKeys : clear.end;
  }
  const bool sees_keys = begin < end_for(tile.first) && begin_for(last) < end;
  const bool all_see_keys = sees_keys && !(Form::kWindowed && is_irregular) && !Form::kLabelled;
  if (Form::kWeighsHidden && !all_see_keys) begin = 0, end = sizes.keys, is_irregular = true;
  // A query that sees no key is NaN in eager PyTorch if its products are, which only `masked_score` can tell.
  if (Form::kWatchesKeys && kTestsKeys<Form> && !sees_keys) is_irregular = true;
  if (begin >= end) begin = 0, end = kMayBeIrregular<Form>, is_irregular = true;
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

// What two idle warps look at, and where they report it: 1 for what is not finite, else 0.
template <class Element>
struct Watched {
  Rows<Element> keys, values;
  float* misfits;
  int count;  // of those: at least two for each block
};

// The tiles of a head share out its keys.
template <class Form>
DEVICE void watch_attention(const Watched<typename Form::Element>& watched, const AttentionSizes& sizes) {
  auto& memory = block_memory<AttentionMemory<Form>>();
  const int tiles = (sizes.queries + kQueries - 1) / kQueries * sizes.heads_per_key;
  const int share = (sizes.keys + tiles - 1) / tiles;
  bool is_spoilt = false;
  for (Cursor<kTilesAhead> at;; at.advance()) {
    memory.tile_ring.wait_until_full(at);
    const QueryTile tile = memory.tiles[at.slot];
    __syncwarp();
    memory.tile_ring.release(at);
    if (tile.blocks == 0) break;
    const int head = tile.head / sizes.heads_per_key;
    int begin = (tile.first / kQueries * sizes.heads_per_key + tile.head % sizes.heads_per_key) * share;
    int end = min(begin + share, sizes.keys);
    // Under padding alone, all tiles take in the same keys.
    if (!Form::kCausal && !Form::kWindowed && !Form::kLabelled) {
      if (begin >= tile.begin) begin = max(begin, tile.end);
      if (end <= tile.end) end = min(end, tile.begin);
    }
    if (Form::kWatchesKeys) is_spoilt |= watched.keys.template spoil<Form::kDepth, 64>(tile.batch, head, begin, end);
    is_spoilt |= watched.values.template spoil<Form::kColumns, 64>(tile.batch, head, begin, end);
  }
  is_spoilt = __any_sync(kAllLanes, is_spoilt);
  for (int i = 2 * (blockIdx.x + threadIdx.x % 32 * gridDim.x) + threadIdx.x / 32 % 2; i < watched.count;
       i += 64 * gridDim.x)
    watched.misfits[i] = is_spoilt;
}

// The running softmax of a thread's two rows. Element i of a fragment is in row i / 2 % 2.
struct Softmax {
  static constexpr float kLog2E = 1.44269504f;
  float peak[2] = {-infinity(), -infinity()};  // before scaling
  float sum[2] = {0, 0};                       // of this thread's columns
  float rate[2], shift[2];

  // Weights are powers of two, of a score times this rate, less the peak times it. Only the second product is rounded,
  // and among huge scores its error would overflow. So there the rate is cut to a power of two, which rounds nothing;
  // scores that differ at all are then far apart at either rate.
  DEVICE static float rate_at(float top, float scale) {
    const float rate = scale * kLog2E;
    return fabsf(top) * rate < 0x1p26f ? rate : __uint_as_float(__float_as_uint(rate) & 0xff800000);
  }

  // Takes in a block's peaks, and gives what the earlier blocks' results must be multiplied by.
  template <int N>
  DEVICE Pack<float, 2> rise(const float (&scores)[N], float scale) {
    Pack<float, 2> fade;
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
    return fade;
  }

  // Then turns its scores into weights.
  template <int N>
  DEVICE void weigh(float (&scores)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      sum[i / 2 % 2] += scores[i] = fast_exp2(fmaf(scores[i], rate[i / 2 % 2], -shift[i / 2 % 2]));
  }

  // `total` is the row's sum over all its threads.
  DEVICE float log_sum_exp(int row, float total, float scale) const {
    const float by = rate_at(peak[row], scale), excess = fmaf(peak[row], by, -__fmul_rn(peak[row], by));
    return peak[row] == -infinity() ? peak[row] : peak[row] * scale + (__log2f(total) - excess) * (1 / kLog2E);
  }
};

// Hides the keys whose label is not their query's. A warp compares them once for each label among its queries.
template <class Form, class Problem>
DEVICE void hide_strangers(const Problem& problem, const AttentionSizes& sizes, const QueryTile& tile, int first_row,
                           int key, float (&scores)[Form::kKeys / 2]) {
  constexpr int kWords = Form::kKeys / 32;
  i64 of_keys[kWords], of_queries[2];
  u32 alike[2][kWords] = {};
  for (int word = 0; word < kWords; ++word)
    of_keys[word] =
        problem.key_label(tile.batch, tile.head, min(key + 32 * word + int(threadIdx.x % 32), sizes.keys - 1));
  for (int row = 0; row < 2; ++row)
    of_queries[row] =
        problem.query_label(tile.batch, tile.head, min(tile.first + first_row + 8 * row, sizes.queries - 1));
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    for (u32 left = kAllLanes; left != 0;) {
      const i64 label = __shfl_sync(kAllLanes, of_queries[row], __ffs(left) - 1);
      left &= ~__ballot_sync(kAllLanes, of_queries[row] == label);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const u32 bits = __ballot_sync(kAllLanes, of_keys[word] == label);
        if (of_queries[row] == label) alike[row][word] = bits >> threadIdx.x % 4 * 2;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Form::kKeys / 2; ++i) {
    if (!(alike[i / 2 % 2][i / 16] >> (i / 4 % 4 * 8 + i % 2) & 1))
      scores[i] = Form::kWatchesKeys ? scores[i] - infinity() : -infinity();
  }
}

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
  const bool is_clear = !kVariesByBlock<Form> || (key >= tile.clear_begin && key + kKeys <= tile.clear_end);
  const bool is_irregular = kMayBeIrregular<Form> && tile.is_irregular;
  if constexpr (Form::kMapped) {
    if (!is_irregular && !is_clear) problem.hide(tile.batch, tile.head, tile.first + first_row, key, scores);
    if (is_irregular) problem.bias(tile.batch, tile.head, tile.first + first_row, key, scores);
  } else if constexpr (kMayBeIrregular<Form>) {
    if (is_irregular) change([&](auto... at) { return problem.masked_score(at...); });
  }
  if constexpr (Form::kChangesScores) {
    if (!is_irregular) change([&](auto... at) { return problem.score(at...); });
  }
  if constexpr (Form::kLabelled) {
    if (!is_irregular && !is_clear) hide_strangers<Form>(problem, sizes, tile, first_row, key, scores);
  }
  const auto end_for = [&](int row) {
    const int end = kTestsKeys<Form> ? tile.end : sizes.keys;
    return Form::kCausal && (Form::kMapped || !is_irregular) ? min(end, tile.first + row + sizes.diagonal + 1) : end;
  };
  if (end_for(warpgroup * 64) < key + kKeys) {
    const int ends[2] = {end_for(first_row) - my_key, end_for(first_row + 8) - my_key};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? scores[i] : -infinity();
  }
  const auto begin_for = [&](int row) {
    return Form::kWindowed && !is_irregular ? max(tile.begin, tile.first + row - sizes.window) : tile.begin;
  };
  if ((kTestsKeys<Form> || Form::kWindowed) && begin_for(warpgroup * 64 + 63) > key) {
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
    if (kVariesByBlock<Form>) tile.clear_begin = uniform(next.clear_begin), tile.clear_end = uniform(next.clear_end);
    if (kTestsKeys<Form> || Form::kWindowed)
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
  const auto take_scores = [&] {
    pin(scores);
    free_block();
    if (block + 1 == tile.blocks) {
      memory.query_ring.release(query_at);
      query_at.advance();
    }
    const float scale = score_block<Form>(problem, sizes, tile, block, warpgroup, first_row, scores);
    return softmax.rise(scores, scale);
  };
  const auto round_weights = [&] {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights[i] = narrow_pair(Element{}, scores[2 * i], scores[2 * i + 1]);
    if constexpr (Form::kDrops) {
      problem.dropout.drop(weights, tile.batch * sizes.heads + tile.head, tile.first + first_row,
                           first_key<Form>(tile) + block * kKeys);
    }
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
      float inverse = Form::kZeroesEmptyRows && sum == 0 ? 0 : fast_inverse(sum);
      if constexpr (Form::kDrops) inverse /= problem.dropout.kept_share;
      Element* to = out + done.batch * sizes.batch_stride + done.head * sizes.head_stride + query * sizes.query_stride;
      store_row<Form::kColumns>(to, query < sizes.queries, result, row, inverse);
      if (log_sum_exp != nullptr && lane % 4 == 0 && query < sizes.queries) {
        log_sum_exp[(i64(done.batch) * sizes.heads + done.head) * sizes.queries + query] =
            last.log_sum_exp(row, sum, kMayBeIrregular<Form> && done.is_irregular ? 1 : sizes.scale);
      }
    }
  };

  if (!next_tile()) return;
  memory.ring.wait_until_full(at);
  turns.take();
  start_scores();
  turns.hand_over();
  wait_for_products<0>();
  take_scores();
  softmax.weigh(scores);
  round_weights();
  memory.ring.wait_until_full(at);
  // One step scores the next block and weighs the last one. Those within a tile get a loop of their own.
  const auto step = [&](bool adds) {
    turns.take();
    start_scores();
    start_weighing(adds);
    turns.hand_over();
    wait_for_products<1>();
    const Pack<float, 2> fade = take_scores();
    // As a loop, the first wait also keeps ptxas from moving the second above the search for the peaks.
    pin(scores);
    memory.ring.wait_until_full(at);
    wait_for_products<0>();
    pin(result);
    free_block();
    softmax.weigh(scores);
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

// 384 threads. `log_sum_exp` may be null.
template <class Form, class Problem>
DEVICE void attention(const Problem& problem, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                      typename Form::Element* out, float* log_sum_exp, const AttentionSizes& sizes,
                      const Watched<typename Form::Element>& watched = {}) {
  auto& memory = block_memory<AttentionMemory<Form>>();
  static_assert(sizeof(memory) <= Form::kSharedBytes);
  if (threadIdx.x == 0) {
    memory.query_ring.open(1, 8);
    memory.ring.open(1, 8);
    memory.tile_ring.open(1, Form::kWatchesValues ? 11 : 9);
    publish_barriers();
  }
  __syncthreads();
  const int warpgroup = warp_number() / 4;
  if (warpgroup == 2) {
    give_up_registers<40>();
    if (warp_number() == 9) plan_attention<Form>(problem, sizes);
    if (Form::kWatchesValues && warp_number() >= 10) watch_attention<Form>(watched, sizes);
    if (threadIdx.x == 2 * kWarpgroup) load_attention<Form>(q, k, v, sizes);
  } else {
    claim_registers<232>();
    attend<Form>(warpgroup, problem, out, log_sum_exp, sizes);
  }
}
