// The Problem of attention.cuh as PyTorch's operators state it: with a mask that is a tensor, and with dropout.
#pragma once

#include "attention.cuh"
#include "dropout.cuh"
#include "mask_tensor.cuh"

template <class Form>
struct OperatorProblem {
  MaskTensor<typename Form::MaskValue> mask;
  const bool* spoilt;  // as `find_spoilt_keys` gives it
  int heads_per_key, key_heads;
  float scale;
  Dropout dropout;

  DEVICE int block_at(int batch, int head, int query, int key) const {
    const int blocks = (mask.keys + kMappedKeys - 1) / kMappedKeys;
    const bool is_spoilt = spoilt[(batch * key_heads + quotient(head, heads_per_key)) * blocks + key / kMappedKeys];
    return mask.block_at(batch, head, query, key) | is_spoilt * kShowsSome;
  }

  // Adds minus infinity to those of a thread's products that the mask hides, for the keys from `key` on.
  template <int N>
  DEVICE void hide(int batch, int head, int query, int key, float (&products)[N]) const {
    Pack<u32, N / 16> bits[2];
    for (int row = 0; row < 2; ++row)
      bits[row] = mask.template hidden_keys<N / 16>(batch, head, min(query + 8 * row, mask.queries - 1), key);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (bits[i / 2 % 2][i / 16] >> threadIdx.x % 4 * 2 & 1 << (i / 4 % 4 * 8 + i % 2)) products[i] -= infinity();
    }
  }

  // The same for an irregular tile, whose products it also scales.
  template <int N>
  DEVICE void bias(int batch, int head, int query, int key, float (&products)[N]) const {
    const i64 block = mask.block_number(batch, head, min(query, mask.queries - 1), key);
    if constexpr (sizeof(typename Form::MaskValue) > 1) {
      if (mask.map[block] & kBiasesSome) {
#pragma unroll
        for (int run = 0; run < N / 8; ++run) {
          const auto biases = mask.template run_of<kWarpgroup>(block, key % kMappedKeys / 16 + run);
          for (int i = 0; i < 8; ++i) products[8 * run + i] = fmaf(products[8 * run + i], scale, widen(biases[i]));
        }
        return;
      }
    }
    hide(batch, head, query, key, products);
#pragma unroll
    for (int i = 0; i < N; ++i) products[i] *= scale;
  }
};
