#pragma once

#include <random>

#include "compiler/ir/evaluate.h"
#include "compiler/ir/value.h"
#include "compiler/rewrite/tiling.h"

namespace kw {

/// Draws small float64 graphs, and inputs for them, from a seed.
class RandomGraph {
 public:
  explicit RandomGraph(uint32_t seed) : engine_(seed) {}

  /// Both ends are included.
  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution<int64_t>(low, high)(engine_); }
  int axis_of(Value x) { return static_cast<int>(between(0, x.rank() - 1)); }
  Shape shape();
  Value input(const Shape& shape);
  /// A matmul, or a convolution with any settings.
  Value contraction();
  ReducedTiles tiling_of(Value x);
  /// A view of a tensor of this shape that permutes, slices, pads, broadcasts or reshapes it.
  Node view_of(NodeId operand, const Shape& from);
  /// `x` after a random map, norm, view or reduction.
  Value step(Value x);

  Builder builder;
  std::vector<Elements> inputs;

 private:
  Value broadcast_input(Value like);
  Value map_step(Value x);

  std::mt19937 engine_;
};

/// Whether two graphs give the same outputs, but for rounding.
bool agree(const Graph& a, const Graph& b, const std::vector<Elements>& inputs);

}  // namespace kw
