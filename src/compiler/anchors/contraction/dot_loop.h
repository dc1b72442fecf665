#pragma once

#include <functional>

#include "compiler/tile/frame.h"
#include "compiler/tile/schedule.h"

namespace kw {

/// Where one tiling's tile lies.
struct Placement {
  Index origin;
  int tile_axis = -1;  ///< none for a block of one
};

/// An operand of the dtype `given`, rounded as the matrix unit should get it for `precision`.
tile::Value dot_operand(tile::Builder& builder, tile::Value value, DType given, Precision precision);

/// Writes the sum of a contraction, or of twins, for one tile, and returns each with the kernel's tile axes. The
/// operands are computed by `evaluate`, as matrices whose rows and columns run over the blocks of their side's groups.
State write_dot_loop(tile::Builder& builder, const Graph& graph, const Space& space,
                     const std::vector<int>& contractions, const Schedule& schedule,
                     const std::vector<Placement>& placements, const Frame& frame,
                     const std::function<tile::Value(Frame&, int instance)>& evaluate);

}  // namespace kw
