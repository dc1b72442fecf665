#include "compiler/anchors/contraction/expanding.h"

#include <algorithm>

#include "compiler/anchors/contraction/bit_fields.h"
#include "compiler/anchors/contraction/quantised.h"
#include "compiler/space/sides.h"

namespace kw {

namespace {

constexpr int64_t kMostRowsInTiles = 256;

bool is_expanded(const Graph& graph, NodeId contraction, int side) {
  return takes_expansions(graph[contraction]) && !expansion_of(graph, graph[contraction].operands[side]).empty();
}

/// Of an input that is overwritten, the new value is among the outputs.
bool may_be_overwritten(const Graph& graph, const Node& input) {
  return std::ranges::any_of(
      graph.outputs, [&](NodeId id) { return graph[id].dtype == input.dtype && graph[id].shape == input.shape; });
}

NodeId cheap_products(Builder& builder, const Graph& graph, Node sum, int side) {
  const std::vector<NodeId> factors = builder[sum.operands[0]].operands;
  const Value x(builder, factors[1 - side]);
  const Value weights(builder, factors[side]);
  const auto is_constant = [&](const Node& input) { return !may_be_overwritten(graph, input); };
  const std::optional<Value> terms = side == 1 ? terms_by_runs(x, weights, is_constant) : std::nullopt;
  sum.operands[0] = (terms ? *terms : x * in_float32(weights)).id();
  return builder.add(std::move(sum));
}

}  // namespace

bool has_expansion(const Graph& graph, NodeId contraction) {
  return is_expanded(graph, contraction, 0) || is_expanded(graph, contraction, 1);
}

bool expands_in_tiles(const Graph& graph, NodeId contraction) {
  if (!has_expansion(graph, contraction)) return false;
  const Sides sides = sides_alone(graph, contraction);
  return (is_expanded(graph, contraction, 0) && sides.columns <= kMostRowsInTiles) ||
         (is_expanded(graph, contraction, 1) && sides.rows <= kMostRowsInTiles);
}

Node with_stored_expansions(Builder& builder, const Graph& graph, NodeId contraction, Node node) {
  for (const int side : {0, 1}) {
    NodeId& operand = node.operands[side];
    if (is_expanded(graph, contraction, side))
      operand = builder.add({Copy{}, {operand}, builder[operand].shape, builder[operand].dtype});
  }
  return node;
}

Graph with_cheap_expansions(const Graph& graph) {
  const std::set<NodeId> expansions = expansions_in(graph);
  if (expansions.empty()) return graph;
  return rebuild(graph, [&](Builder& builder, Node node, NodeId old) {
    if (is_thin_sum(node)) {
      const std::vector<NodeId>& factors = graph[graph[old].operands[0]].operands;
      for (int side = static_cast<int>(factors.size()); side-- > 0;) {
        if (expansions.contains(factors[side])) return cheap_products(builder, graph, std::move(node), side);
      }
    }
    for (const int side : {0, 1}) {
      if (!takes_expansions(node) || !expansions.contains(graph[old].operands[side])) continue;
      const Value operand(builder, node.operands[side]);
      node.operands[side] = in_float32(operand).to(operand.dtype()).id();
    }
    return builder.add(std::move(node));
  });
}

}  // namespace kw
