#include "compiler/ir/builder.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

/// Tensor cores truncate their sums, which leaves this many products of FP8 as exact as float32 would.
constexpr int64_t kLongestExactSum = 256;

}  // namespace

Graph keep_fp8(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, Node node, NodeId) {
    const auto is_widened = [&](NodeId id) {
      const Node& cast = builder[id];
      return cast.is<Map>() && cast.as<Map>()->op == Op::Cast && byte_size(cast.dtype) <= 4 && is_float(cast.dtype) &&
             builder[cast.operands[0]].dtype == DType::Float8;
    };
    if (!node.is<Contract>() || !is_widened(node.operands[0]) || !is_widened(node.operands[1]))
      return builder.add(node);
    const Contract& how = *node.as<Contract>();
    const bool is_wide = builder[node.operands[0]].dtype == DType::Float32;
    if (is_wide && !is_at_most(element_count(how.summed), kLongestExactSum)) return builder.add(node);
    const auto narrowed = [&](NodeId id) {
      return builder.cast(builder[id].operands[0], is_wide ? DType::Float16 : DType::Float8);
    };
    const NodeId lhs = narrowed(node.operands[0]);
    return builder.contract(lhs, narrowed(node.operands[1]), node.shape, how);
  });
}

}  // namespace kw
