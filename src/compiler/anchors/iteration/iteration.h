#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// Whether one kernel can take an Iterate node through all its steps, with its states on chip.
bool fits_one_kernel(const Graph& graph, NodeId iteration);

}  // namespace kw
