#pragma once

#include <optional>

#include "compiler/fuse/space.h"
#include "compiler/ir/builder.h"
#include "hardware/chip.h"
#include "kernels/forms.h"

/// How a kernel's contraction maps onto the templates for Hopper in src/kernels, where it does.
namespace kw {

/// The type's name in the templates.
std::string cuda_type(DType dtype);

/// The template that can run a contraction, and about how long it takes.
struct HopperChoice {
  Anchor anchor = Anchor::Tiles;
  double seconds = 0;
  bool wants_slices = false;  ///< a few blocks would take long sums whole, where Triton cuts them up
};
std::optional<HopperChoice> hopper_choice(const Graph& graph, NodeId contraction, const Chip& chip);

/// The contraction for that template, with its operands laid out if the template needs that.
NodeId on_hopper(Builder& builder, Node contraction, Anchor anchor);

/// The ways to run a Recur node in its template, the likeliest to be fastest first. There may be none.
std::vector<RecurrenceForm> recurrence_forms(const Graph& graph, NodeId recurrence, const Chip& chip);

/// A batch of matrices that TMA can read, contiguous along the sum.
struct Matrices {
  NodeId tensor = -1;
  int64_t start = 0;
  int64_t row_stride = 0;
  int64_t batch_stride = 0;
};

/// A space as a batch of matmuls. Axes are listed outermost first.
struct MatmulLayout {
  MatmulShape shape;
  std::vector<int> batch_axes;
  std::vector<int> row_axes;
  std::vector<int> column_axes;
  std::vector<int> contractions;   ///< instances: one, or twins
  std::vector<Matrices> operands;  ///< A, B, and B's twin or low half
};
std::optional<MatmulLayout> matmul_layout(const Graph& graph, const Space& space);

/// One axis of an image along which a window slides. A stride's residues count as channels, so that neighbouring
/// results read neighbouring positions.
struct LineAxis {
  int axis = -1;
  int tap = -1;  ///< the summed axis, if it slides
  int64_t extent = 1;
  int64_t shifts = 1;
  int64_t spacing = 1;  ///< between shifts
  int64_t stride = 1;
  bool is_reversed = false;

  int64_t reach() const { return (shifts - 1) * spacing; }
};

/// A space as a convolution over a line of positions: see convolution.cuh.
struct LineLayout {
  int contraction = -1;
  Access input;  ///< over the space's axes
  Access weight;
  LineAxis across;
  LineAxis down;  ///< with no axis, each row stands alone
  std::vector<int> outer_axes;
  std::vector<int> group_axes;
  std::vector<int> column_axes;
  std::vector<int> channel_axes;
  Shape channel_extents;  ///< a sliding axis counts its residues
};
std::optional<LineLayout> line_layout(const Graph& graph, const Space& space);

/// One way to cut a LineLayout into variants.
struct LineCut {
  int64_t strip = 1;  ///< results across
  int64_t pitch = 1;  ///< positions in a row of the line
  LineShape shape;
  LineForm form;
};
/// The likeliest to be fastest first.
std::vector<LineCut> line_cuts(const Graph& graph, const Space& space, const LineLayout& layout, const Chip& chip);

}  // namespace kw
