#pragma once

#include "compiler/targets/cuda/sm90/axes.h"
#include "kernels/sm90/matmul_forms.h"

namespace kw::sm90 {

/// A batch of matrices that TMA can read.
struct Matrices {
  NodeId tensor = -1;
  Extent start = 0;
  Extent line_stride = 0;
  Extent batch_stride = 0;
  bool is_transposed = false;  ///< its lines run across the sum, and not along it
};

/// A space as a batch of matmuls: see matmul.cuh. Axes are listed outermost first.
struct MatmulLayout {
  MatmulShape shape;  ///< at the example's sizes
  std::vector<int> batch_axes;
  std::vector<int> row_axes;
  std::vector<int> column_axes;
  std::vector<int> contractions;   ///< instances: one, or twins
  std::vector<Matrices> operands;  ///< A, B, and B's twin or low half
  /// The last of the column axes, if the epilogue reduces along them. A span of the shape holds whole runs of these,
  /// unless it is reduced in parts.
  std::vector<int> reduced_axes;
  bool is_reduced_in_parts = false;
};

/// Nothing unless the template can read the operands, and do any reductions.
std::optional<MatmulLayout> matmul_layout(const Graph& graph, const Space& space);

}  // namespace kw::sm90
