#pragma once

#include "compiler/rewrite/tiling.h"

namespace kw {

/// The sums of the tiles of a contraction, as a smaller contraction of summed operands, if a count of operations and
/// bytes says that this costs less than the share `worthwhile` of the whole contraction.
///
/// The positions within a tile become summed axes of the contraction. An axis that only one operand depends on is then
/// summed in that operand alone.
///
/// Eager's mean of many results averages their roundings away. So if few products are left and the chip `has_float64`,
/// all that follows the first pass over an operand is done in that. Without it, a contraction at float32's accuracy
/// is left as it is.
std::optional<Value> sum_inside(Value contraction, const ReducedTiles& tiling, bool has_float64,
                                double worthwhile = 0.7);

}  // namespace kw
