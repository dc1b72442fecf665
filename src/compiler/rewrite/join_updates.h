#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// A new tensor that is filled chunk after chunk is a Join, whose pieces their own kernels can store in place.
Graph join_updates(const Graph& graph);

}  // namespace kw
