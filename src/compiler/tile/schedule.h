#pragma once

#include <string>

#include "compiler/tile/groups.h"
#include "hardware/chip.h"

namespace kw {

/// How one group is spread out: a tile holds `block` positions, a program takes `steps` tiles in turn, and the grid
/// has as many parts as it then takes to cover the group.
struct Tiling {
  Group group;
  int64_t block = 1;
  int64_t steps = 1;
  int64_t parts() const { return ceil_div(group.extent, block * steps); }
};

/// A tiling's loop and its share of the grid, at every size.
struct Spread {
  Extent steps;
  Extent parts;
};

/// Schedules are made for typical extents. A program loops over all of a reduced run-time extent that it covers there,
/// and the grid grows with any other.
Spread spread_of(const Tiling& tiling, const Space& space);

/// The tunable choices of one kernel.
struct Schedule {
  std::vector<Tiling> tilings;
  int warps = 4;
  int stages = 1;

  // Of a contraction.
  int64_t depth_block = 0;    ///< summed positions in one dot
  bool is_unrolled = false;   ///< the sum is written out, so a loop around it keeps the invariant operand on chip
  bool is_swapped = false;    ///< the right operand gives the dot's rows
  Side fastest = Side::None;  ///< the side that neighbouring programs differ in
  bool in_thirds = false;     ///< as tile::Dot's

  // Of attention.
  int64_t key_parts = 1;    ///< programs that share a tile's keys, and whose results a second launch merges
  bool skips_keys = false;  ///< a first pass over the mask finds the first and the last key that a tile sees

  bool is_row_major = false;  ///< a tile's axes are in the groups' order, as a block's are, and not in reverse
  bool is_fallback = false;   ///< its operands may not be finite
  bool moves_boxes = false;   ///< accesses are transfers of boxes, and the matrix unit rounds its sums
  double estimated_seconds = 0;

  /// Whether this side's groups make up the dot's rows, not its columns.
  bool gives_rows(Side side) const { return (side == Side::Rhs) == is_swapped; }
  int64_t programs() const;
  int64_t tiles_in_a_program() const;
};

/// Names a schedule among those of its kernel: "tile=128x64 k=32 warps=4 stages=3".
std::string to_string(const Schedule& schedule);

/// Without those that have an earlier one's name.
std::vector<Schedule> distinct(std::vector<Schedule> schedules);

int64_t round_up_to_power_of_two(int64_t value);
/// The largest block up to `most` that does not overhang the extent by much, or else `least`.
int64_t block_for(int64_t extent, int64_t most, int64_t least);

}  // namespace kw
