#pragma once

#include "compiler/ir/graph.h"

/// A matmul with block scales is written as a batch of short products, which are scaled and then summed over the batch.
/// One kernel loops over the blocks, and the products are never stored.
namespace kw {

/// The Contract whose blocks a node scales and sums, or -1.
NodeId scaled_blocks_under(const Graph& graph, NodeId sum);

/// Whether some node does that to this Contract.
bool has_scaled_blocks(const Graph& graph, NodeId contraction);

}  // namespace kw
