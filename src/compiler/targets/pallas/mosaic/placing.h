#pragma once

#include "compiler/ir/tile.h"

namespace kw::mosaic {

/// The axes of some values, and where they are held.
struct Layout {
  enum class Kind {
    Registers,  ///< spread over the threads as `warps`, `lanes` and `runs` say
    Sums,       ///< in registers, as wgmma leaves them
    Staged,     ///< spread like Registers, on its way to shared memory: a dot's operand, with the summed axis last
    Window      ///< a dot's operand in shared memory, with its axes in the array's order
  };

  Kind kind = Kind::Registers;
  FixedShape shape;
  int depth_axis = 1;  ///< of a dot's operand
  // On each axis, a thread holds `runs` neighbours, and so many lanes and warps lie side by side.
  FixedShape warps = {};
  FixedShape lanes = {};
  FixedShape runs = {};
};

/// A program in which each tile has the axes of a layout, whole or with an extent of one.
struct Placed {
  tile::Program program;
  std::vector<Layout> layouts;
  std::vector<int> layout_of;  ///< by value; -1 for a scalar
  int warpgroups = 1;          ///< they share the rows of the sums, and `Given` is the number of one
};

/// Mosaic cannot reshape or transpose a tile in registers, nor move one from a layout to another. So each value is
/// computed in the layout that its reader wants, once for each if they differ, and lanes take up the difference:
///
///     sums[64, 16].reshape(64, 2, 8) + lanes(8, axis 2)   becomes   sums[64, 16] + lanes(16, axis 1) % 8
Placed place(const tile::Program& program);

}  // namespace kw::mosaic
