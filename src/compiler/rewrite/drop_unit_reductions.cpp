#include <limits>

#include "compiler/ir/value.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

bool reduces_nothing(const Builder& builder, const Node& node) {
  if (const auto* scan = node.as<Scan>()) return node.shape[scan->axis] == 1;
  return node.is<Reduce>() && builder[node.operands[0]].shape == node.shape;
}

/// One half of the pair that a reducer makes of a single element.
Value half_of(Reducer reducer, int position, Value x) {
  if (reducer == Reducer::Moments) return position == 0 ? x : x - x;
  if (reducer != Reducer::Softmax) {
    return position == 0 ? x : x.sibling(x.builder().fill(int64_t{0}, x.shape(), DType::Int64));
  }
  const Value shift = where(equal(map(Op::Abs, x), std::numeric_limits<double>::infinity()), 0, x);
  return position == 0 ? shift : map(Op::Exp, x - shift);
}

}  // namespace

Graph drop_unit_reductions(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, const Node& node, NodeId /*old*/) {
    if (const auto* part = node.as<Part>(); part != nullptr && reduces_nothing(builder, builder[node.operands[0]])) {
      const Node& pair = builder[node.operands[0]];
      return half_of(pair.as<Reduce>()->reducer, part->position, {builder, pair.operands[0]}).id();
    }
    const bool is_pair = node.is<Reduce>() && gives_pair(node.as<Reduce>()->reducer);
    return !is_pair && reduces_nothing(builder, node) ? node.operands[0] : builder.add(node);
  });
}

}  // namespace kw
