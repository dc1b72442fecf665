#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// A state-space model decays its state by exponentials of differences of running sums. Each rounding of such a sum is
/// a relative error in the result, of tens of units in the last place, so they are computed in float64. That is for
/// chips on which it is nearly as fast.
Graph widen_exponents(const Graph& graph);

}  // namespace kw
