#include "compiler/rewrite/select_gathers.h"

#include "compiler/ir/value.h"

namespace kw {

namespace {

constexpr int64_t kFewChoices = 16;

}  // namespace

Graph select_gathers(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, const Node& node, NodeId /*old*/) {
    const Gather* gather = node.as<Gather>();
    if (gather == nullptr || node.shape[gather->axis] != 1 || node.dtype == DType::Bool) return builder.add(node);
    const Value source(builder, node.operands[0]);
    const Shape shape = source.shape();
    const Node& stored = source.node().is<View>() ? builder[source.node().operands[0]] : source.node();
    const bool is_cheap = is_at_most(shape[gather->axis], kFewChoices) ||
                          typical(element_count(shape)) <= typical(element_count(stored.shape));
    if (!is_cheap) return builder.add(node);
    const Value choice = source.sibling(builder.iota(axes_of(shape)[gather->axis], shape));
    const Value is_chosen = equal(choice, source.sibling(node.operands[1]).to(DType::Int64));
    return where(is_chosen, source.widened(), 0).sum({gather->axis}).to(node.dtype).id();
  });
}

}  // namespace kw
