#include <cmath>

#include "compiler/ir/free_nodes.h"
#include "compiler/ir/operations.h"
#include "compiler/rewrite/passes.h"
#include "compiler/rewrite/tiling.h"

namespace kw {

namespace {

/// The maps between a tensor and the reduction of a monotonic function of it.
struct Descent {
  NodeId leaf = -1;
  bool is_reversed = false;
  std::vector<NodeId> factors;  ///< whose signs, known only at run time, may reverse it again
};

std::optional<double> constant_of(const Node& node) {
  const auto* fill = node.as<Fill>();
  return fill != nullptr ? std::optional(as_double(fill->value)) : std::nullopt;
}

/// max(x, x * slope), with a positive slope.
bool is_leaky(const Reductions& graph, const Node& node) {
  const Node& scaled = graph[node.operands.back()];
  return node.as<Map>()->op == Op::Max && scaled.is<Map>() && scaled.as<Map>()->op == Op::Mul &&
         scaled.operands[0] == node.operands[0] && constant_of(graph[scaled.operands[1]]).value_or(0) > 0;
}

/// Moves the leaf to its operand if it is monotonic in it, and returns how often the maps passed read that operand.
size_t step_down(const Reductions& graph, const ReducedTiles& tiling, Descent& descent) {
  const Node& node = graph[descent.leaf];
  if (!node.is<Map>() || !is_float(node.dtype) || !is_float(graph[node.operands[0]].dtype)) return 0;
  const Op op = node.as<Map>()->op;
  const bool leaks = is_leaky(graph, node);
  if (leaks || info_of(op).has(OpInfo::kNeverFalls) || op == Op::Neg) {
    descent.leaf = node.operands[0];
    descent.is_reversed ^= op == Op::Neg;
    return leaks ? 2 : 1;
  }
  if (op != Op::Add && op != Op::Sub && op != Op::Mul && op != Op::Max && op != Op::Min) return 0;
  const int side = graph.is_uniform_in_tiles(tiling.of(node.operands[1])) ? 0 : 1;
  const NodeId other = node.operands[1 - side];
  const auto constant = constant_of(graph[other]);
  if (!graph.is_uniform_in_tiles(tiling.of(other))) return 0;
  if (constant && (!std::isfinite(*constant) || (op == Op::Mul && *constant == 0))) return 0;
  if (op == Op::Mul && !constant) descent.factors.push_back(other);
  descent.is_reversed ^= (op == Op::Sub && side == 1) || (op == Op::Mul && constant.value_or(0) < 0);
  descent.leaf = node.operands[side];
  return 1;
}

/// Goes as deep as it can. Signs cost a product of their own, so factors are passed only to get ahead of a norm.
/// Among half types it stops just after a rounding: if the reduction gets a kernel of its own, that is what is stored.
Descent descend(const Reductions& graph, const ReducedTiles& tiling) {
  Descent best{tiling.source};
  Descent current = best;
  bool is_ahead_of_norm = false;
  bool is_among_halves = false;
  for (size_t reads = 1; graph.user_count(current.leaf) == reads;) {
    const bool centers = graph.centers(current.leaf);
    reads = step_down(graph, tiling, current);
    if (reads == 0) break;
    is_ahead_of_norm = is_ahead_of_norm || centers;
    const DType dtype = graph[current.leaf].dtype;
    is_among_halves = is_among_halves || dtype != compute_type(dtype);
    const bool may_stop = !is_among_halves || is_widening(graph, graph[current.leaf]);
    if ((current.factors.empty() || is_ahead_of_norm) && may_stop) best = current;
  }
  return best;
}

/// The sign of a node before it is broadcast, if it may be negative. It leaves out inverse deviations, so as not to
/// wait for them.
std::optional<Value> sign_of(const Reductions& graph, NodeId id) {
  const Node& node = graph[id];
  if (const auto* view = node.as<View>(); view != nullptr && view->access.bounds.empty()) {
    const auto sign = sign_of(graph, node.operands[0]);
    if (!sign) return std::nullopt;
    Shape thin = node.shape;
    for (size_t axis = 0; axis < thin.size(); ++axis) thin[axis] = graph.varies(id, axis) ? thin[axis] : 1;
    return sign->broadcast(graph[node.operands[0]].shape).viewed(thin, view->access);
  }
  const auto* map = node.as<Map>();
  if (map != nullptr && map->op == Op::Rsqrt) return std::nullopt;
  if (map != nullptr && map->op == Op::Mul && !sign_of(graph, node.operands[0]))
    return sign_of(graph, node.operands[1]);
  const Value x = graph.now(id);
  return where(less(x, 0), x.constant(-1.0), 1);
}

/// The maps from `leaf` up to the tiling's source, applied to `extreme` instead.
Value replay(const Reductions& graph, const ReducedTiles& tiling, NodeId leaf, Value extreme) {
  if (tiling.source == leaf) return extreme;
  if (graph.is_uniform_in_tiles(tiling)) return first_of_tiles(graph.now(tiling.source), tiling);
  Node node = graph[tiling.source];
  node.shape = tiling.counts;
  for (NodeId& operand : node.operands) operand = replay(graph, tiling.of(operand), leaf, extreme).id();
  return extreme.sibling(extreme.builder().add(node));
}

std::optional<Value> hoist(const Reductions& graph, NodeId id) {
  const auto reducer = graph.reducer_of(id);
  if (reducer != Reducer::Max && reducer != Reducer::Min) return std::nullopt;
  const ReducedTiles tiling = graph.tiling_of(id);
  const Descent descent = descend(graph, tiling);
  if (descent.leaf == tiling.source) return std::nullopt;

  Value x = graph.now(descent.leaf);
  std::optional<Value> sign;
  for (const NodeId factor : descent.factors) {
    if (const auto next = sign_of(graph, factor)) sign = sign ? *sign * next->to(x.dtype()) : next->to(x.dtype());
  }
  const Reducer inner = (reducer == Reducer::Max) == descent.is_reversed ? Reducer::Min : Reducer::Max;
  if (!sign) return replay(graph, tiling, descent.leaf, reduce_tiles(inner, x, tiling));
  const Value extreme = reduce_tiles(inner, x * *sign, tiling) * first_of_tiles(sign->broadcast(x.shape()), tiling);
  return replay(graph, tiling, descent.leaf, extreme);
}

}  // namespace

Graph hoist_extremes(const Graph& graph) { return Reductions::rewrite(graph, hoist); }

}  // namespace kw
