#pragma once

#include <functional>

#include "compiler/plan/frame.h"
#include "compiler/plan/schedule.h"

namespace kw {

/// Where one tiling's tile lies.
struct Placement {
  Index origin;
  int tile_axis = -1;  ///< none for a block of one
};

/// Writes a contraction's sum for one tile, and returns it with the kernel's tile axes. The operands are computed by
/// `evaluate`, as matrices whose rows and columns run over the blocks of their side's groups.
tile::Value write_dot_loop(tile::Builder& builder, const Graph& graph, const Space& space, int contraction,
                           const Schedule& schedule, const std::vector<Placement>& placements, const Frame& frame,
                           const std::function<tile::Value(Frame&, int instance)>& evaluate);

}  // namespace kw
