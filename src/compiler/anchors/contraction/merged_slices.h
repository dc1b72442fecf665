#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// The slices of a thin matmul are added up by the next norm's kernel. Where its result is only cut up and rotated, as
/// queries and keys are, the sum is written out, so that those kernels do it and it needs no launch of its own.
Graph with_slices_added_by_readers(const Graph& graph);

}  // namespace kw
