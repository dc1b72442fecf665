#pragma once

#include "compiler/ir/graph.h"

/// A concatenation can be a choice among its pieces, made in every kernel that reads it. Where it has many pieces, or
/// would be stored anyway, it is better that each piece's own kernel writes it in place.
namespace kw {

/// Keeps the Join nodes that are worth writing in place, and makes choices of the others. A join that begins with
/// another, as a dense block's do, takes over that one's pieces.
Graph with_worthwhile_joins(const Graph& graph);

/// Replaces each Join by a Blank, Slots and a Filled node. Joins that begin alike share one blank.
Graph with_joins_in_place(const Graph& graph);

bool has_joins(const Graph& graph);

}  // namespace kw
