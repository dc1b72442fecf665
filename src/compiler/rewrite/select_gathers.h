#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// A TPU cannot load single elements by position. Where there are few to choose from, or where the choices together
/// cover the source only once, as one label in each row of logits does, a gather becomes a comparison and a sum.
/// The positions must lie inside the source.
Graph select_gathers(const Graph& graph);

}  // namespace kw
