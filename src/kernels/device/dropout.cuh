// Which of attention's weights dropout takes out. They are those that PyTorch's FlashAttention takes out from the same
// state of the generator, so either direction may be PyTorch's: a weight gets one byte of Philox 4x32 with seven
// rounds.
#pragma once

#include "numbers.cuh"

struct Dropout {
  const u64* state;  // the generator's seed and offset
  u32 most_kept;     // the largest byte whose weight stays
  float kept_share;  // one less the probability

  // For a lane's 16 weights among 16 queries and 32 keys, in the order that wgmma gives them. The top bit of a byte is
  // set if its weight is dropped. `head` counts through the batch.
  DEVICE Pack<u32, 4> draw(int head, int query, int key) const {
    const u64 seed = __ldg(state), offset = __ldg(state + 1) + u64(head) * 32 + threadIdx.x % 32;
    Pack<u32, 4> x{u32(offset), u32(offset >> 32), u32(query) / 16, u32(key) / 32};
#pragma unroll
    for (u32 round = 0; round < 7; ++round) {
      const u64 a = u64(x[0]) * 0xD2511F53, b = u64(x[2]) * 0xCD9E8D57;
      x = {u32(b >> 32) ^ x[1] ^ (u32(seed) + round * 0x9E3779B9), u32(b),
           u32(a >> 32) ^ x[3] ^ (u32(seed >> 32) + round * 0xBB67AE85), u32(a)};
    }
    // The mean of a byte and this one reaches 128 just where their sum would carry.
    const u32 rest = (255 - most_kept) * 0x01010101;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = (x[i] & rest) + ((x[i] ^ rest) >> 1 & 0x7f7f7f7f);
    return x;
  }

  // Zeroes some of a warp's weights, which are pairs of a half type, for the keys from a multiple of 32 on.
  template <int N>
  DEVICE void drop(u32 (&weights)[N], int head, int query, int key) const {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
      const Pack<u32, 4> drawn = draw(head, query, key + 4 * i);
#pragma unroll
      for (int j = 0; j < 8; ++j) weights[i + j] &= ~pick_bytes(drawn[j / 2], j % 2 ? 0xbbaa : 0x9988);
    }
  }
};

// The same for a warp that holds 16 keys as its rows, and 64 queries as its columns.
struct DroppedByKey {
  u32 bits[2];  // for even and for odd queries

  DEVICE void draw(const Dropout& dropout, int head, int query, int key) {
    const int lane = threadIdx.x % 32;
    u32 by_query = 0;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Pack<u32, 4> drawn = dropout.draw(head, query + 16 * block, key);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        by_query |= ((key & 16 ? drawn[2 + row] : drawn[row]) & 0x80808080) >> (7 - 2 * block - row);
    }
#pragma unroll
    for (int odd = 0; odd < 2; ++odd)
      bits[odd] = __shfl_sync(kAllLanes, by_query, (lane % 4 * 2 + odd) * 4 + lane / 8) >> lane / 4 % 2 * 8;
  }

  DEVICE bool has(int element) const {
    return (bits[element % 2] >> (element / 4 % 2 * 16 + element / 8 * 2 + element / 2 % 2) & 1) != 0;
  }
};
