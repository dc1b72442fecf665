#include <bit>

#include "compiler/rewrite/passes.h"
#include "compiler/rewrite/tiling.h"

namespace kw {

namespace {

/// Whether whole windows fit the tiles of a kernel, whose sides are powers of two.
bool fits_kernel_tiles(const ReducedTiles& tiling) {
  for (size_t axis = 0; axis < tiling.counts.size(); ++axis) {
    if (tiling.counts[axis] != 1 && !std::has_single_bit(static_cast<uint64_t>(typical(tiling.lengths[axis]))))
      return false;
  }
  return true;
}

/// As overlapping windows do. They are best taken one to a thread, and not as parts of a long reduction.
bool repeats_elements(const Reductions& graph, NodeId id) {
  const Node& node = graph[id];
  return node.is<View>() &&
         typical(element_count(node.shape)) >= 2 * typical(element_count(graph[node.operands[0]].shape));
}

/// The reduction of these tiles as one with the reduction that made them, if one did.
std::optional<Value> merge(const Reductions& graph, Reducer reducer, const ReducedTiles& tiling) {
  if (graph.user_count(tiling.source) > 1) return std::nullopt;
  const Node& node = graph[tiling.source];
  std::optional<Value> merged;
  if (const auto below = graph.through_view(tiling)) {
    merged = merge(graph, reducer, *below);
  } else if (reducer == Reducer::Sum && node.is<Map>() && node.as<Map>()->op == Op::Mul) {
    const auto* factor = graph[node.operands[1]].as<Fill>();
    if (factor != nullptr) merged = merge(graph, reducer, tiling.of(node.operands[0]));
    if (merged) merged = *merged * factor->value;
  } else if (graph.reducer_of(tiling.source) == reducer) {
    const ReducedTiles both = graph.through_reduction(tiling);
    if (!fits_kernel_tiles(both) && fits_kernel_tiles(graph.tiling_of(tiling.source))) return std::nullopt;
    if (reducer != Reducer::Sum && repeats_elements(graph, both.source)) return std::nullopt;
    merged = merge(graph, reducer, both);
    if (!merged) merged = reduce_tiles(reducer, graph.now(both.source), both);
  }
  return merged;
}

}  // namespace

Graph merge_reductions(const Graph& graph) {
  return Reductions::rewrite(graph, [](const Reductions& old, NodeId id) -> std::optional<Value> {
    const auto reducer = old.reducer_of(id);
    if (!reducer || gives_pair(*reducer) || old.user_count(old[id].operands[0]) > 1) return std::nullopt;
    return merge(old, *reducer, old.tiling_of(id));
  });
}

}  // namespace kw
