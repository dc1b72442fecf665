// A mask of attention that is a tensor: truth values, or a bias. A first kernel notes what each of its blocks holds, so
// that both passes skip the blocks that it hides, and never read it themselves. Where a block hides some scores they
// read a bit for each, and where it biases them, a copy in the order of their own threads.
#pragma once

#include "skipping.cuh"

constexpr int kMappedQueries = 64;

// Strides are zero along the axes that it is the same along. Its keys are contiguous.
template <class Value>
struct MaskTensor {
  const Value* values;
  Strides strides;
  u8* map;
  Strides map_strides;
  u32* hidden;    // 256 words for each block of the map
  Value* biases;  // a value for each of its scores; none for truth values
  int queries, keys;

  // Past the last query or key it repeats that one. The lowest bfloat16 hides a key altogether, as it does in
  // PyTorch's fused kernels, where it overflows.
  DEVICE float bias(int batch, int head, int query, int key) const {
    const Value value = load<1>(values + strides.at(batch, head, min(query, queries - 1)) + min(key, keys - 1))[0];
    if constexpr (sizeof(Value) == 1) {
      return value ? 0 : -infinity();
    } else {
      return widen(value) < -2.3e38f ? -infinity() : widen(value);
    }
  }

  DEVICE i64 block_number(int batch, int head, int query, int key) const {
    return map_strides.at(batch, head, query / kMappedQueries) + key / kMappedKeys;
  }
  DEVICE int block_at(int batch, int head, int query, int key) const {
    return map[block_number(batch, head, query, key)];
  }

  // These are of a map that was made for them. The first has a query's bits for N * 32 keys, from a multiple of that
  // on.
  template <int N>
  DEVICE Pack<u32, N> hidden_keys(int batch, int head, int query, int key) const {
    const u32* block = hidden + 256 * block_number(batch, head, query, key);
    return load<N>(block + query % kMappedQueries * 4 + key % kMappedKeys / 32);
  }
  DEVICE Pack<u32, 2> hidden_queries(int batch, int head, int query, int key) const {
    return load<2>(hidden + 256 * block_number(batch, head, query, key) + key % kMappedKeys * 2);
  }

  // Eight of a thread's biases. wgmma gives each of kThreads threads so many such runs of a block.
  template <int kThreads>
  DEVICE Pack<Value, 8> run_of(i64 block, int run) const {
    return load<8>(biases + block * kMappedQueries * kMappedKeys + (run * kThreads + threadIdx.x % kThreads) * 8);
  }
};

// For cuDNN, PyTorch makes -65504 of a false value, which bfloat16 rounds to -65536. That leaves a key no weight beside
// one that is seen. Whether all these queries are known to see one, by a look at where they most often do.
template <bool kCausal, class Value>
DEVICE bool all_see_keys(const MaskTensor<Value>& mask, int batch, int head, int first) {
  const int query = min(first + int(threadIdx.x % kMappedQueries), mask.queries - 1);
  const auto sees = [&](int key) { return mask.bias(batch, head, query, key) > -1000; };
  return !__syncthreads_or(!(sees(query) | sees(0) | (!kCausal && sees(mask.keys - 1))));
}

// kMappedKeys threads, and a block for each entry of the map, which has this many heads and rows.
template <bool kByKey, bool kCausal, class Value>
DEVICE void map_mask(const MaskTensor<Value>& mask, int heads, int rows) {
  const int columns = (mask.keys + kMappedKeys - 1) / kMappedKeys, line = blockIdx.x / columns;
  const int batch = line / rows / heads, head = line / rows % heads;
  const int first = line % rows * kMappedQueries, key = blockIdx.x % columns * kMappedKeys + threadIdx.x;
  const bool is_outweighed = sizeof(Value) > 1 && all_see_keys<kCausal>(mask, batch, head, first);
  bool shows = false, changes = false, biases = false;
  for (int half = 0; half < 2; ++half) {
    float values[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) values[i] = mask.bias(batch, head, first + 32 * half + i, key);
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const bool hides = values[i] == -infinity() || (is_outweighed && -65536 <= values[i] && values[i] <= -65504);
      shows |= !hides, changes |= values[i] != 0, biases |= values[i] != 0 && !hides;
      if constexpr (kByKey) {
        word |= u32(hides) << i;
      } else if (const u32 of_query = __ballot_sync(kAllLanes, hides); i == threadIdx.x % 32) {
        word = of_query;
      }
    }
    const int place = kByKey ? 2 * threadIdx.x + half : (32 * half + threadIdx.x % 32) * 4 + threadIdx.x / 32;
    mask.hidden[i64(256) * blockIdx.x + place] = word;
  }
  shows = __syncthreads_or(shows), changes = __syncthreads_or(changes), biases = __syncthreads_or(biases);
  if (threadIdx.x == 0) mask.map[blockIdx.x] = shows * kShowsSome + changes * kChangesSome + biases * kBiasesSome;
  if constexpr (sizeof(Value) > 1) {
    constexpr int kThreads = kByKey ? 2 * kMappedKeys : 2 * kMappedQueries;
#pragma unroll 2
    for (int at = threadIdx.x; biases && at < kMappedQueries * kMappedKeys / 8; at += kMappedKeys) {
      const int thread = at % kThreads, first_row = thread / 32 * 16 + thread % 32 / 4;
      Pack<float, 8> run;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = first_row + i / 2 % 2 * 8, column = at / kThreads * 16 + i / 4 * 8 + thread % 4 * 2 + i % 2;
        run[i] = mask.bias(batch, head, first + (kByKey ? column : row), key - threadIdx.x + (kByKey ? row : column));
      }
      store_rounded(mask.biases + i64(blockIdx.x) * kMappedQueries * kMappedKeys + 8 * at, run);
    }
  }
}

// After that, kMappedKeys threads for each block of keys of each of their heads. It says which of those that would be
// skipped are not all finite.
template <int kDepth, class Value, class Element>
DEVICE void find_spoilt_keys(const MaskTensor<Value>& mask, const Rows<Element>& keys, const Rows<Element>& values,
                             bool* spoilt, int key_heads, int heads_per_key) {
  const int columns = (mask.keys + kMappedKeys - 1) / kMappedKeys, line = blockIdx.x / columns;
  const int batch = line / key_heads, head = line % key_heads;
  const int begin = blockIdx.x % columns * kMappedKeys, end = min(begin + kMappedKeys, mask.keys);
  bool is_skipped = false;
  for (int i = threadIdx.x; i / heads_per_key * kMappedQueries < mask.queries; i += kMappedKeys) {
    const int query = i / heads_per_key * kMappedQueries;
    is_skipped |= !(mask.block_at(batch, head * heads_per_key + i % heads_per_key, query, begin) & kShowsSome);
  }
  const auto spoils = [&](const Rows<Element>& rows) {
    return rows.template spoil<kDepth, kMappedKeys>(batch, head, begin, end);
  };
  const bool is_spoilt = __syncthreads_or(__syncthreads_or(is_skipped) && (spoils(keys) | spoils(values)));
  if (threadIdx.x == 0) spoilt[blockIdx.x] = is_spoilt;
}
