#include "compiler/ir/builder.h"
#include "compiler/rewrite/passes.h"

namespace kw {

Graph keep_fp8(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, Node node, NodeId) {
    const auto is_widened = [&](NodeId id) {
      const Node& cast = builder[id];
      return cast.is<Map>() && cast.as<Map>()->op == Op::Cast && byte_size(cast.dtype) == 2 &&
             builder[cast.operands[0]].dtype == DType::Float8;
    };
    if (!node.is<Contract>() || !is_widened(node.operands[0]) || !is_widened(node.operands[1]))
      return builder.add(node);
    return builder.contract(builder[node.operands[0]].operands[0], builder[node.operands[1]].operands[0], node.shape,
                            *node.as<Contract>());
  });
}

}  // namespace kw
