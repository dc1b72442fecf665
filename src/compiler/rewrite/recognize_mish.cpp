#include "compiler/ir/free_nodes.h"
#include "compiler/ir/value.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

/// PyTorch's default, above which softplus is the identity to within float32's rounding.
constexpr double kSoftplusThreshold = 20;

bool is_map(const Node& node, Op op) { return node.is<Map>() && node.as<Map>()->op == op; }

/// The builder merges equal nodes, so building a formula again finds the node that holds it.
bool is_softplus(NodeId candidate, Value x) {
  const Value exponential = map(Op::Exp, x);
  const Value plain = map(Op::Log1p, exponential);
  return candidate == plain.id() || candidate == where(less(kSoftplusThreshold, x), x, plain).id() ||
         candidate == map(Op::Log, exponential + 1).id();
}

}  // namespace

Graph recognize_mish(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, const Node& node, NodeId /*old*/) {
    if (!is_map(node, Op::Mul) || node.dtype != DType::Float32) return builder.add(node);
    for (const int side : {0, 1}) {
      const Value x(builder, node.operands[side]);
      const Node& gate = builder[before_rounding(builder, node.operands[1 - side])];
      if (is_map(gate, Op::Tanh) && is_softplus(before_rounding(builder, gate.operands[0]), x))
        return map(Op::Mish, x).id();
    }
    return builder.add(node);
  });
}

}  // namespace kw
