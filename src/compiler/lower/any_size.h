#pragma once

#include <set>

#include "compiler/ir/source_graph.h"

namespace kw {

/// The positions of the operators whose lowering holds for the stand-ins of the run-time sizes only.
///
/// A lowering may subtract extents, compare them or turn them into floats, and its nodes then no longer say how they
/// follow from the sizes. So each operator is lowered under two very different sets of stand-ins, and must read alike.
/// The positions are in what `prepared` makes of the graph.
std::set<int> size_bound_operators(const SourceGraph& source,
                                   const std::function<SourceGraph(const SourceGraph&)>& prepared);

}  // namespace kw
