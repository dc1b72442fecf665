#pragma once

#include "compiler/ir/builder.h"

namespace kw {

/// Whether a Contract has a quantised operand (see quantised.h).
bool has_expansion(const Graph& graph, NodeId contraction);

/// Whether it has one that few rows meet, so that it costs less to compute in each tile than to store.
bool expands_in_tiles(const Graph& graph, NodeId contraction);

/// The Contract with its quantised operands stored for the length of the call.
Node with_stored_expansions(Builder& builder, const Graph& graph, NodeId contraction, Node node);

/// After strategies: each expansion that a matmul's kernel computes, in its cheapest form.
Graph with_cheap_expansions(const Graph& graph);

}  // namespace kw
