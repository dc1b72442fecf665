#pragma once

#include "compiler/rewrite/tiling.h"

namespace kw {

/// The sums of the tiles of a contraction, as a smaller contraction of summed operands, if a count of operations and
/// bytes says that this costs less than the share `worthwhile` of the whole contraction.
///
/// The positions within a tile become summed axes of the contraction. An axis that only one operand depends on is then
/// summed in that operand alone.
std::optional<Value> sum_inside(Value contraction, const ReducedTiles& tiling, double worthwhile = 0.7);

}  // namespace kw
