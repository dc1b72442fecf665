#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// Runs the algebraic passes. Each keeps the graph's meaning for all inputs and weights.
/// With `has_float64`, the few products that stand for many are taken in that.
Graph rewrite(Graph graph, bool has_float64 = false);

}  // namespace kw
