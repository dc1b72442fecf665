#include "compiler/anchors/contraction/merged_slices.h"

#include <algorithm>

#include "compiler/ir/value.h"

namespace kw {

namespace {

constexpr int64_t kMostAdded = 4;

/// After its rounding and any bias.
bool is_cut_up(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId sum) {
  const Extent count = element_count(graph[sum].shape);
  NodeId last = sum;
  const auto is_whole = [&](NodeId user) {
    return user >= 0 && (graph[user].is<Map>() || graph[user].is<View>()) && element_count(graph[user].shape) == count;
  };
  while (users[last].size() == 1 && is_whole(users[last][0])) last = users[last][0];
  return std::ranges::any_of(users[last], [&](NodeId user) {
    return user >= 0 && graph[user].is<View>() && typical(element_count(graph[user].shape)) < typical(count);
  });
}

}  // namespace

Graph with_slices_added_by_readers(const Graph& graph) {
  const auto is_sliced = [&](const Node& node) {
    return node.is<Reduce>() && node.as<Reduce>()->thin == ThinPart::Slices;
  };
  if (std::ranges::none_of(graph.nodes, is_sliced)) return graph;
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId old) {
    if (!is_sliced(node) || !is_cut_up(graph, users, old)) return builder.add(node);
    const Value slices(builder, node.operands[0]);
    if (!is_at_most(slices.extent(0), kMostAdded)) return builder.add(node);
    Value sum = slices.sliced(0, 0, 1);
    for (int64_t i = 1; i < fixed(slices.extent(0)); ++i) sum = sum + slices.sliced(0, i, 1);
    return sum.id();
  });
}

}  // namespace kw
