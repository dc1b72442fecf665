#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// Runs the algebraic passes. Each keeps the graph's meaning for all inputs and weights.
Graph rewrite(Graph graph);

}  // namespace kw
