#include "compiler/space/gathered.h"

#include <algorithm>

#include "compiler/ir/free_nodes.h"

namespace kw {

namespace {

/// Whether one position stands for at least two whole axes of the gather.
bool takes_matrices(const Graph& graph, const Node& gather) {
  const View* spread = graph[gather.operands[1]].as<View>();
  int axes = 0;
  for (int axis = 0; spread != nullptr && axis < std::ssize(gather.shape); ++axis)
    axes += gather.shape[axis] != 1 && !spread->access.uses(axis) ? 1 : 0;
  return axes >= 2;
}

}  // namespace

bool is_read_through(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  return node.is<View>() || node.is<Gather>() || is_widening(graph, node);
}

bool masks_rows(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (!node.is<Map>() || node.as<Map>()->op != Op::Where || node.shape.size() < 3) return false;
  const View* spread = graph[node.operands[0]].as<View>();
  const Fill* other = graph[node.operands[2]].as<Fill>();
  return spread != nullptr && !spread->access.uses(static_cast<int>(node.shape.size()) - 1) && other != nullptr &&
         as_double(other->value) == 0 &&
         (is_read_through(graph, node.operands[1]) || graph[node.operands[1]].is<Input>());
}

bool has_masked_rows(const Graph& graph, NodeId id) {
  return masks_rows(graph, graph[id].is<Map>() && is_read_through(graph, id) ? graph[id].operands[0] : id);
}

bool chooses_matrices(const Graph& graph, const Node& contraction) {
  const Contract& how = *contraction.as<Contract>();
  if (how.is_packed || how.summed.size() != 1) return false;
  for (NodeId id : contraction.operands) {
    for (; is_read_through(graph, id); id = graph[id].operands[0]) {
      if (graph[id].is<Gather>() && takes_matrices(graph, graph[id])) return true;
    }
  }
  return false;
}

std::optional<int> condition_of_use(const Graph& graph, const Space& space, int contraction) {
  std::optional<int> condition;
  for (const Instance& user : space.instances) {
    if (std::ranges::count(user.operands, contraction) == 0) continue;
    const Map* map = graph[user.node].as<Map>();
    const bool chooses =
        user.is_computed() && map != nullptr && map->op == Op::Where && user.operands[2] != contraction;
    if (condition || !chooses || closure(space, user.operands[0]).contains(contraction)) return std::nullopt;
    condition = user.operands[0];
  }
  return condition && users_of(graph)[space[contraction].node].size() == 1 ? condition : std::nullopt;
}

}  // namespace kw
