#include "compiler/fuse/roundings.h"

#include <algorithm>

#include "compiler/ir/free_nodes.h"
#include "compiler/ir/operations.h"

namespace kw {

namespace {

bool is_zero(const Node& node) { return node.is<Fill>() && as_double(node.as<Fill>()->value) == 0; }

/// Whether its result jumps where an operand's last bit changes. Rounding changes no sign.
bool is_step(const Graph& graph, const Node& node) {
  if (const Reduce* reduce = node.as<Reduce>())
    return reduce->reducer == Reducer::ArgMax || reduce->reducer == Reducer::ArgMin;
  const Map* map = node.as<Map>();
  if (map == nullptr) return node.is<Library>() || node.is<Iterate>();
  if (map->op == Op::Lt || map->op == Op::Le)
    return std::ranges::none_of(node.operands, [&](NodeId id) { return is_zero(graph[id]); });
  return !is_float(node.dtype) || node.dtype == DType::Float8 || map->op == Op::Fmod ||
         info_of(map->op).has(OpInfo::kRounds);
}

}  // namespace

Graph with_fewer_roundings(Graph graph, const Plan& plan) {
  std::vector<bool> stays(graph.size());
  std::vector<bool> leads_to_step(graph.size());
  for (const Kernel& kernel : plan.kernels) {
    for (const NodeId tensor : tensors_written(graph, kernel)) stays[tensor] = true;
  }
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const bool passes_step = is_step(graph, node) || (leads_to_step[id] && !node.is<Contract>());
    const bool needs_narrow = node.is<View>() ? stays[id] : !is_widening(graph, node);
    for (const NodeId operand : node.operands) {
      if (passes_step) leads_to_step[operand] = true;
      if (needs_narrow) stays[operand] = true;
    }
  }
  std::vector<bool> follows_contraction(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    follows_contraction[id] =
        node.is<Contract>() ? node.as<Contract>()->anchor != Anchor::Scores
                            : std::ranges::any_of(node.operands, [&](NodeId it) { return follows_contraction[it]; });
    if (is_implied_rounding(node) && follows_contraction[id] && !stays[id] && !leads_to_step[id])
      std::get<Map>(node.operation).rounding = Rounding::Skipped;
  }
  return graph;
}

}  // namespace kw
