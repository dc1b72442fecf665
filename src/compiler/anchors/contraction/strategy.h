#pragma once

#include <map>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"
#include "compiler/target_machine.h"

namespace kw {

/// How a contraction may run, likeliest to be fastest first:
///   "packed"  on half-precision tensor cores, from operands that an earlier kernel lays out (see pack.h)
///   "packed2", "packed4", "packed8"  the same, with that many neighbouring results to a row (see widen.h)
///   "arranged"  on tensor cores, from float32 operands that are laid out as packed ones are
///   "direct"  on tensor cores, straight from the caller's layout
///   "expanded"  the same, from quantised weights that an earlier kernel expands (see quantised.h)
///   "fma"     as products and a sum, for depthwise convolutions, matrix-vector products and other thin shapes
std::vector<std::string> strategies_for(const Graph& graph, NodeId contraction, const TargetMachine& target);

/// Whether only a tile program keeps a far larger tensor out of memory: its weights, expanded, or its blocks' products.
bool needs_tiles(const Graph& graph, NodeId contraction);

/// Rewrites each contraction for the strategy given for its source operator, or else for its first.
Graph apply_strategies(const Graph& graph, const TargetMachine& target, const std::map<int, std::string>& by_operator);

}  // namespace kw
