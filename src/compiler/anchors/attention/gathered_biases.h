#pragma once

#include <set>

#include "compiler/ir/graph.h"

namespace kw {

/// The views that repeat a bias from a table, such as one of relative positions, over the batch of an attention.
/// Left as they are, they cost the attention two dependent loads for each score, and the second is scattered.
std::set<NodeId> gathered_biases(const Graph& graph, int64_t most_bytes);

/// The graph with each of these stored once, in the order of the scores.
Graph with_stored_biases(const Graph& graph, const std::set<NodeId>& biases);

}  // namespace kw
