#include <map>

#include "compiler/ir/free_nodes.h"
#include "compiler/rewrite/passes.h"
#include "compiler/rewrite/summed_contraction.h"

namespace kw {

namespace {

/// Paths through a graph multiply with its depth.
constexpr int kMostVisits = 200;

/// Moves one sum towards the graph's inputs. Sums ahead of an offset lose the digits that the offset would have
/// cancelled, so nothing moves unless the end of the way brings a real gain.
class SumHoister {
 public:
  SumHoister(const Reductions& graph, NodeId sum, bool has_float64) : graph_(graph), has_float64_(has_float64) {
    claim_operands(sum);
  }

  /// The sums of the tiles in the shape `tiling.counts`, if there is a better way to them.
  std::optional<Value> hoist(const ReducedTiles& tiling) {
    if (++visits_ > kMostVisits) return std::nullopt;
    const std::optional<Value> sums = hoist_in_any_shape(tiling);
    return sums ? std::optional(sums->reshaped(tiling.counts)) : std::nullopt;
  }

 private:
  bool is_claimed(NodeId id) { return reads_[id] == graph_.user_count(id); }

  /// Finds the nodes that only this sum needs.
  void claim_operands(NodeId id) {
    for (const NodeId operand : graph_[id].operands) {
      ++reads_[operand];
      const Node& node = graph_[operand];
      const bool is_passable = node.is<Map>() || node.is<View>() || graph_.reducer_of(operand) == Reducer::Sum;
      if (is_passable && is_claimed(operand) && reads_.size() < kMostVisits) claim_operands(operand);
    }
  }

  std::optional<Value> hoist_in_any_shape(const ReducedTiles& tiling) {
    const Node& node = graph_[tiling.source];
    if (const auto below = graph_.through_view(tiling)) return hoist(*below);
    if (graph_.reducer_of(tiling.source) == Reducer::Sum) {
      return is_claimed(tiling.source) ? hoist(graph_.through_reduction(tiling)) : std::nullopt;
    }
    if (node.is<Contract>()) {
      return is_claimed(tiling.source) ? sum_inside(graph_.now(tiling.source), tiling, has_float64_) : std::nullopt;
    }
    if (!node.is<Map>()) return std::nullopt;
    const Op op = node.as<Map>()->op;
    if (is_implied_rounding(node) || (is_widening(graph_, node) && node.dtype == DType::Float32))
      return hoist(tiling.of(node.operands[0]));
    if (op == Op::Add || op == Op::Sub) return hoist_terms(tiling, op);
    if (op == Op::Neg) {
      const auto sums = hoist(tiling.of(node.operands[0]));
      return sums ? std::optional(-*sums) : std::nullopt;
    }
    if (op != Op::Mul && op != Op::Div) return std::nullopt;
    const auto sums = hoist_past_factor(tiling, op, 0);
    return sums || op == Op::Div ? sums : hoist_past_factor(tiling, op, 1);
  }

  std::optional<Value> hoist_terms(const ReducedTiles& tiling, Op op) {
    const ReducedTiles left = tiling.of(graph_[tiling.source].operands[0]);
    const ReducedTiles right = tiling.of(graph_[tiling.source].operands[1]);
    if (graph_.centers(tiling.source) && graph_.is_uniform_in_tiles(right)) return plain_sum(left) - plain_sum(right);
    const auto a = hoist(left);
    const auto b = hoist(right);
    if (!a && !b) return std::nullopt;
    return map(op, a ? *a : plain_sum(left), b ? *b : plain_sum(right));
  }

  /// The axes along which the factor is constant are summed before it is applied, and the others after.
  std::optional<Value> hoist_past_factor(const ReducedTiles& tiling, Op op, int side) {
    const NodeId factor = graph_[tiling.source].operands[1 - side];
    ReducedTiles before = tiling.of(graph_[tiling.source].operands[side]);
    ReducedTiles after = tiling;
    for (size_t axis = 0; axis < tiling.counts.size(); ++axis) {
      if (graph_.varies(factor, axis)) before.counts[axis] *= tiling.lengths[axis];
      (graph_.varies(factor, axis) ? before : after).lengths[axis] = 1;
    }
    const auto sums = element_count(before.lengths) != 1 ? hoist(before) : std::nullopt;
    if (!sums) return std::nullopt;
    return reduce_tiles(Reducer::Sum, map(op, *sums, first_of_tiles(graph_.now(factor), before)), after);
  }

  /// Multiplies instead of summing along the axes on which the source is broadcast.
  Value plain_sum(const ReducedTiles& tiling) const {
    ReducedTiles summed = tiling;
    for (size_t axis = 0; axis < tiling.counts.size(); ++axis) {
      if (!graph_.varies(tiling.source, axis)) summed.counts[axis] = summed.lengths[axis] = 1;
    }
    const Extent repeats = element_count(tiling.lengths) / element_count(summed.lengths);
    return (reduce_tiles(Reducer::Sum, graph_.now(tiling.source), summed) * repeats).broadcast(tiling.counts);
  }

  const Reductions& graph_;
  bool has_float64_;
  std::map<NodeId, size_t> reads_;
  int visits_ = 0;
};

}  // namespace

Graph hoist_sums(const Graph& graph, bool has_float64) {
  return Reductions::rewrite(graph, [=](const Reductions& old, NodeId id) -> std::optional<Value> {
    if (old.reducer_of(id) != Reducer::Sum || !is_float(old[id].dtype)) return std::nullopt;
    return SumHoister(old, id, has_float64).hoist(old.tiling_of(id));
  });
}

}  // namespace kw
