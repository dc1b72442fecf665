#pragma once

#include "kernels/source.h"

/// Both passes of attention as PyTorch's operators state it. Sizes, strides and masks are arguments, which
/// kernelwright/cuda_attention.py gives.
namespace kw::sm90 {

struct AttentionOperator {
  std::string element;
  int depth = 64;  ///< of every head: a multiple of 8
  bool is_causal = false;
  std::string mask;  ///< the type of its values, if it has one: "bool" or `element`
  bool drops = false;
};

inline constexpr int kWidestForward = 256;
inline constexpr int kWidestBackward = 128;

struct AttentionPass {
  /// In the order that they run. Different kernels have different names.
  std::vector<CudaKernel> kernels;
  int rows = 0;  ///< in a step: of keys going forward, and of queries going backward
};

AttentionPass attention_forward(const AttentionOperator& op);
AttentionPass attention_backward(const AttentionOperator& op);

/// How many of the query heads that share a key's head the backward pass takes in one tile. With fewer than all, there
/// are more tiles to fill the chip, and their gradients must be added up.
int64_t heads_in_a_tile(int64_t heads_per_key, int64_t key_heads_in_all, int64_t keys, bool is_causal, int cores);

}  // namespace kw::sm90
