#include "compiler/anchors/attention/gathered_biases.h"

#include <algorithm>

#include "compiler/anchors/attention/attention.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/free_nodes.h"

namespace kw {

namespace {

constexpr int64_t kFewestRepeats = 4;

/// A view's shape, with 1 along the axes that it only repeats.
Shape unrepeated(const Node& view) {
  Shape shape(view.shape.size(), 1);
  for (const int axis : variables_of(view.as<View>()->access.coordinates)) shape[axis] = view.shape[axis];
  return shape;
}

bool is_gathered(const Graph& graph, NodeId id) {
  while (graph[id].is<View>() || is_widening(graph, graph[id])) id = graph[id].operands[0];
  return graph[id].is<Gather>();
}

bool repeats_gathered_matrices(const Graph& graph, const Node& node, int64_t most_bytes) {
  if (!node.is<View>() || !node.as<View>()->access.bounds.empty() || !is_float(node.dtype) || node.shape.size() < 3)
    return false;
  const Shape once = unrepeated(node);
  const int64_t elements = typical(element_count(once));
  return std::all_of(once.end() - 2, once.end(), [](const Extent& side) { return side != 1; }) &&
         elements * kFewestRepeats <= typical(element_count(node.shape)) &&
         elements * byte_size(node.dtype) <= most_bytes && is_gathered(graph, node.operands[0]);
}

}  // namespace

std::set<NodeId> gathered_biases(const Graph& graph, int64_t most_bytes) {
  const std::set<NodeId> scores = score_nodes(graph);
  std::set<NodeId> found;
  for (std::set<NodeId> waiting = scores; !waiting.empty();) {
    const NodeId id = waiting.extract(*waiting.rbegin()).value();
    const Node& node = graph[id];
    if (node.is<Map>()) waiting.insert(node.operands.begin(), node.operands.end());
    if (!scores.contains(id) && repeats_gathered_matrices(graph, node, most_bytes)) found.insert(id);
  }
  return found;
}

Graph with_stored_biases(const Graph& graph, const std::set<NodeId>& biases) {
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId old) {
    if (!biases.contains(old)) return builder.add(node);
    const bool is_widened = is_widening(graph, graph[graph[old].operands[0]]) && builder[node.operands[0]].is<Map>();
    const NodeId narrow = is_widened ? builder[node.operands[0]].operands[0] : node.operands[0];
    const Shape shape = unrepeated(node);
    const NodeId once = builder.view(narrow, shape, node.as<View>()->access);
    const NodeId stored = builder.add({Copy{}, {once}, shape, builder[once].dtype});
    return builder.broadcast(builder.cast(stored, node.dtype), node.shape);
  });
}

}  // namespace kw
