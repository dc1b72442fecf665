#pragma once

#include "compiler/targets/cuda/sm90/axes.h"
#include "hardware/chip.h"
#include "kernels/sm90/convolution_forms.h"

namespace kw::sm90 {

/// One axis of an image along which a window slides. A stride's residues count as channels, so that neighbouring
/// results read neighbouring positions.
struct LineAxis {
  int axis = -1;
  int tap = -1;  ///< the summed axis, if it slides
  Extent extent = 1;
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

  /// The last of the column axes, if the epilogue reduces along them, and the columns that a thread then takes at once.
  std::vector<int> reduced_columns;
  int span = 1;
  /// Whether it also reduces along the images, in parts that a second launch merges, and along these last outer axes.
  bool reduces_images = false;
  std::vector<int> reduced_outer_axes;
};

/// Nothing unless the template can read the operands, and do any reductions.
std::optional<LineLayout> line_layout(const Graph& graph, const Space& space);

/// One way to cut a LineLayout into variants.
struct LineCut {
  int64_t strip = 1;  ///< results across
  int64_t pitch = 1;  ///< positions in a row of the line
  /// A fixed number of strips are variants. Otherwise they follow each other in the line, each with all its rows.
  int64_t strip_variants = 1;
  Extent strips_in_line = 1;
  Extent height = 1;  ///< rows, with those that only taps reach
  /// The positions of all that is reduced together, rounded up to whole warps; or else those of one image.
  Extent image_positions = 1;
  Extent positions = 1;
  LineShape shape;
  LineForm form;
};

/// The likeliest to be fastest first.
std::vector<LineCut> line_cuts(const Graph& graph, const Space& space, const LineLayout& layout, const Chip& chip);

}  // namespace kw::sm90
