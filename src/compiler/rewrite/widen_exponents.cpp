#include "compiler/rewrite/widen_exponents.h"

#include <algorithm>
#include <map>
#include <set>

#include "compiler/ir/builder.h"

namespace kw {

namespace {

/// Whether a float32 node only moves, chooses or adds its operands.
bool is_additive(const Node& node) {
  const Map* map = node.as<Map>();
  const bool adds =
      map != nullptr && (map->op == Op::Add || map->op == Op::Sub || map->op == Op::Neg || map->op == Op::Where);
  const bool sums = node.is<Scan>() && node.as<Scan>()->reducer == Reducer::Sum;
  return node.dtype == DType::Float32 && (adds || sums || node.is<View>());
}

class Widener {
 public:
  NodeId add(Builder& builder, const Node& node) {
    const auto is_summed = [&](NodeId operand) { return summed_.contains(operand); };
    if (node.is<Map>() && node.as<Map>()->op == Op::Exp && is_summed(node.operands[0]))
      return builder.cast(builder.map(Op::Exp, {widened(builder, node.operands[0])}), node.dtype);
    const NodeId id = builder.add(node);
    const Node& added = builder[id];
    if (is_additive(added) &&
        (added.is<Scan>() || std::any_of(added.operands.begin(), added.operands.end(), is_summed)))
      summed_.insert(id);
    return id;
  }

 private:
  NodeId widened(Builder& builder, NodeId id) {
    if (builder[id].dtype == DType::Bool) return id;
    if (!summed_.contains(id)) return builder.cast(id, DType::Float64);
    if (const auto known = wide_.find(id); known != wide_.end()) return known->second;
    Node node = builder[id];
    node.dtype = DType::Float64;
    for (NodeId& operand : node.operands) operand = widened(builder, operand);
    return wide_[id] = builder.add(std::move(node));
  }

  std::set<NodeId> summed_;  ///< running sums, and what is additive in them
  std::map<NodeId, NodeId> wide_;
};

}  // namespace

Graph widen_exponents(const Graph& graph) {
  if (std::none_of(graph.nodes.begin(), graph.nodes.end(), [](const Node& node) { return node.is<Scan>(); }))
    return graph;
  Widener widener;
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId /*old*/) { return widener.add(builder, node); });
}

}  // namespace kw
