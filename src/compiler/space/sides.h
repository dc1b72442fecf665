#pragma once

#include <optional>

#include "compiler/space/space.h"

namespace kw {

/// Which operands of a contraction an axis moves: Lhs and Rhs are a matmul's rows and columns, Both is its batch.
enum class Side { None, Lhs, Rhs, Both };

/// A space's contraction, seen as a batch of matmuls.
struct Sides {
  int instance = -1;
  std::vector<Side> of_axis;
  Extent results = 1;
  // At typical sizes.
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t batch = 1;
  int64_t depth = 1;  ///< products in each sum

  double products() const { return static_cast<double>(rows * columns * batch) * static_cast<double>(depth); }
};

inline bool is_contraction(const Node& node) { return node.is<Contract>() || node.is<Guarded>(); }

std::optional<Sides> find_sides(const Graph& graph, const Space& space);
/// Of a Contract or Guarded node that has a kernel to itself.
Sides sides_alone(const Graph& graph, NodeId node);

/// Whether a space has two narrow contractions of one left operand, with right operands that are read alike, as a gated
/// unit has. They share a loop.
bool has_twins(const Graph& graph, const Space& space);

/// Anchor::Tiles unless the space's contraction is for a template.
Anchor template_anchor(const Graph& graph, const Space& space);

/// Whether a coordinate slides a window: it adds a summed axis to one of the result's `rank` axes.
bool is_windowed(const Access& access, size_t rank);

/// Whether a node is a contraction over images whose result has the weights' channels on this axis.
bool is_convolution(const Node& node, int channels);

/// Whether an axis is passed over more than once: reduced and then used again, as a softmax's is.
bool is_reused(const Axis& axis);

}  // namespace kw
