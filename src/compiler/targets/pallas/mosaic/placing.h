#pragma once

#include <algorithm>

#include "compiler/ir/tile.h"

namespace kw::mosaic {

/// The axes of some values, and where they are held.
struct Layout {
  enum class Kind {
    Registers,  ///< spread over the threads as `warps`, `lanes` and `runs` say
    Sums,       ///< in registers, as wgmma leaves them
    Staged,     ///< spread like Registers, on its way to shared memory: a dot's operand, with the summed axis last
    Window,     ///< a dot's operand in shared memory, with its axes in the array's order
    Gathered,   ///< likewise, but copied there by the threads, over which its offsets are spread
    Stored      ///< sums that have gone through shared memory, so that a warp stores whole lines of them
  };

  Kind kind = Kind::Registers;
  FixedShape shape;
  int depth_axis = 1;  ///< of a dot's operand
  // On each axis, a thread holds `runs` neighbours, and so many lanes and warps lie side by side.
  FixedShape warps = {};
  FixedShape lanes = {};
  FixedShape runs = {};

  bool is_copied() const { return kind == Kind::Window || kind == Kind::Gathered; }
  bool is_factor() const { return is_copied() || kind == Kind::Staged; }
};

/// A program in which each tile has the axes of a layout, whole or with an extent of one.
struct Placed {
  tile::Program program;
  std::vector<Layout> layouts;
  std::vector<int> layout_of;  ///< by value; -1 for a scalar
  int warpgroups = 1;          ///< they share the rows of the sums
  tile::Value warpgroup = -1;  ///< the number of one, if there are two

  bool has(Layout::Kind kind) const { return std::ranges::count(layouts, kind, &Layout::kind) > 0; }
};

/// Mosaic cannot reshape or transpose a tile in registers, nor move one from a layout to another. So each value is
/// computed in the layout that its reader wants, once for each if they differ, and lanes take up the difference:
///
///     sums[64, 16].reshape(64, 2, 8) + lanes(8, axis 2)   becomes   sums[64, 16] + lanes(16, axis 1) % 8
///
/// The only Reshape that is left takes sums to a Stored layout.
Placed place(const tile::Program& program);

}  // namespace kw::mosaic
