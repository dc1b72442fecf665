#include <algorithm>
#include <optional>
#include <set>

#include "compiler/ir/builder.h"
#include "compiler/ir/evaluate.h"
#include "compiler/ir/value.h"
#include "compiler/ir/value_range.h"
#include "compiler/rewrite/passes.h"
#include "compiler/rewrite/positions.h"

namespace kw {

namespace {

constexpr int64_t kMostEvaluated = 1 << 17;

/// The one value of an integer or boolean node that reads no input, if it has only one and that can be shown cheaply.
std::optional<Scalar> only_value(const Builder& builder, NodeId id) {
  if (const std::optional<int64_t> value = uniform_value(builder, id)) return *value;
  if (const std::optional<Range> range = value_range(builder, id); range && range->low == range->high)
    return range->low;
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

/// `where(used, round(sums), 0)` chooses first, so that the contraction's own kernel can see which sums are of no use.
std::optional<NodeId> rounded_last(Builder& builder, const Node& node) {
  if (!node.is<Map>() || node.as<Map>()->op != Op::Where) return std::nullopt;
  const Node& cast = builder[node.operands[1]];
  const Fill* other = builder[node.operands[2]].as<Fill>();
  if (!cast.is<Map>() || cast.as<Map>()->op != Op::Cast || !builder[cast.operands[0]].is<Contract>() ||
      other == nullptr || as_double(other->value) != 0) {
    return std::nullopt;
  }
  return where({builder, node.operands[0]}, Value(builder, cast.operands[0]), 0).to(node.dtype).id();
}

bool is_in_range(const Builder& builder, const Node& check) {
  const std::optional<Range> position = value_range(builder, check.operands[0]);
  const std::optional<Range> extent = value_range(builder, check.operands[1]);
  return position && extent && position->low >= 0 && position->high < extent->low;
}

/// A gather at positions that are known to lie inside its source is a view of it.
std::optional<NodeId> as_view(Builder& builder, const Node& gather) {
  const int axis = gather.as<Gather>()->axis;
  const std::optional<Index> position = position_value(builder, gather.operands[1]);
  if (!position || !Bound{*position, builder[gather.operands[0]].shape[axis]}.always_holds()) return std::nullopt;
  Coordinates at = axes_of(gather.shape);
  at[axis] = *position;
  return builder.view(gather.operands[0], gather.shape, {at});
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
    if (const std::optional<NodeId> view = node.is<Gather>() ? as_view(builder, node) : std::nullopt) return *view;
    if (const Scan* scan = node.as<Scan>(); scan != nullptr && scan->reducer == Reducer::Sum) {
      const Fill* fill = builder[node.operands[0]].as<Fill>();
      if (fill != nullptr && as_double(fill->value) == 0) return node.operands[0];
    }
    if (const std::optional<NodeId> moved = rounded_last(builder, node)) return *moved;
    if (checks_index(node) && is_in_range(builder, node)) return node.operands[0];
    const NodeId id = builder.add(node);
    const bool may_fold = node.is<Scan>() || (map != nullptr && is_comparison(map->op));
    const std::optional<Scalar> value = may_fold ? only_value(builder, id) : std::nullopt;
    return value ? builder.fill(*value, node.shape, node.dtype) : id;
  });
}

}  // namespace kw
