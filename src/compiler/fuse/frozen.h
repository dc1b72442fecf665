#pragma once

#include "compiler/ir/source_graph.h"

namespace kw {

/// By node: whether it follows from frozen weights alone, and so is computed once and not in each call.
std::vector<bool> frozen_nodes(const SourceGraph& source, const Graph& graph);

/// Those, and the constants that they follow from, which a plan may freeze with them.
std::vector<bool> perhaps_frozen_nodes(const SourceGraph& source, const Graph& graph);

}  // namespace kw
