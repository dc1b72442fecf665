#pragma once

#include <set>

#include "compiler/ir/graph.h"
#include "compiler/ir/source_graph.h"
#include "compiler/lower/call.h"
#include "compiler/lower/parallel_layers.h"

namespace kw {

/// Turns framework operators into graph nodes. An operator becomes a Library node if its position is in
/// `keep_in_library`, or if nothing here lowers it with these arguments. Each of `merged` becomes one contraction,
/// unless one of its layers is kept. Concatenations are elementwise choices among their pieces, or else Join nodes.
/// `of_target` is offered what is left, even if it has tensors that no kernel can hold.
Graph lower(const SourceGraph& source, const std::set<int>& keep_in_library = {},
            const std::vector<ParallelLayers>& merged = {}, bool keeps_joins = false, const Lowering& of_target = {});

/// The operators that capture must not decompose: those lowered here, and those whose library kernel no
/// decomposition matches. Names are as in SourceOperator::target.
std::vector<std::string> whole_operators();

}  // namespace kw
