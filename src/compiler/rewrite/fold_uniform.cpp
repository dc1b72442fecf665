#include <algorithm>
#include <optional>
#include <set>

#include "compiler/ir/builder.h"
#include "compiler/ir/evaluate.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

constexpr int64_t kMostEvaluated = 1 << 17;

/// The one value of an integer or boolean node that reads no input, if it has only one and is cheap to evaluate.
std::optional<Scalar> only_value(const Builder& builder, NodeId id) {
  std::set<NodeId> behind;
  int64_t elements = 0;
  for (std::set<NodeId> waiting{id}; !waiting.empty();) {
    const NodeId next = *behind.insert(waiting.extract(*waiting.rbegin()).value()).first;
    const Node& node = builder[next];
    if (depends_on_sizes(node)) return std::nullopt;
    elements += fixed(element_count(node.shape));
    const bool is_plain = node.is<Map>() || node.is<View>() || node.is<Fill>() || node.is<Iota>() || node.is<Scan>();
    if (!is_plain || is_float(node.dtype) || elements > kMostEvaluated) return std::nullopt;
    waiting.insert(node.operands.begin(), node.operands.end());
  }
  Graph small{{}, {static_cast<NodeId>(behind.size()) - 1}};
  std::map<NodeId, NodeId> moved;
  for (const NodeId old : behind) {
    moved[old] = small.size();
    for (NodeId& operand : small.nodes.emplace_back(builder[old]).operands) operand = moved.at(operand);
  }
  const Elements values = evaluate(small, {})[0];
  const bool is_uniform = std::adjacent_find(values.begin(), values.end(), std::not_equal_to<>()) == values.end();
  return is_uniform ? std::optional(values[0]) : std::nullopt;
}

}  // namespace

Graph fold_uniform(const Graph& graph) {
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId /*old*/) {
    const Map* map = node.as<Map>();
    if (map != nullptr && map->op == Op::And && node.dtype == DType::Bool) {
      for (const size_t side : {0, 1}) {
        const Fill* fill = builder[node.operands[side]].as<Fill>();
        if (fill != nullptr) return node.operands[as_double(fill->value) != 0 ? 1 - side : side];
      }
    }
    if (node.is<Gather>() && !is_float(node.dtype) && builder[node.operands[0]].is<Fill>())
      return builder.fill(builder[node.operands[0]].as<Fill>()->value, node.shape, node.dtype);
    const NodeId id = builder.add(node);
    const bool may_fold = node.is<Scan>() || (map != nullptr && is_comparison(map->op));
    const std::optional<Scalar> value = may_fold ? only_value(builder, id) : std::nullopt;
    return value ? builder.fill(*value, node.shape, node.dtype) : id;
  });
}

}  // namespace kw
