#include <algorithm>

#include "compiler/anchors/contraction/contraction_schedules.h"
#include "compiler/anchors/contraction/dot_loop.h"
#include "compiler/anchors/contraction/scaled_blocks.h"
#include "compiler/anchors/kinds.h"
#include "compiler/space/workload.h"

namespace kw {

namespace {

Refusal tile_refusal(const Graph& graph, NodeId root, const Space& space, const Sides& sides, NodeId node,
                     const TargetMachine& target) {
  const Sides alone = sides_alone(graph, node);
  const bool loses_side = (sides.rows == 1 && alone.rows > 1) || (sides.columns == 1 && alone.columns > 1);
  if (sides.batch > alone.batch || loses_side) return "its tile would no longer be a matrix product";
  if (evaluations(space, space[sides.instance].node, true) > kMostRecomputation * generous(alone.results)) {
    return "its results would be computed several times";
  }
  const Index stored = flatten(space.root_at, graph[root].shape);
  int64_t held_rows = 1;
  int64_t held_columns = 1;
  for (const int id : space.tiled_axes()) {
    const Axis& axis = space.axes[id];
    const Side side = sides.of_axis[id];
    const auto sums_blocks = [&](int sum) { return scaled_blocks_under(graph, space[sum].node) == node; };
    if (side == Side::Both && target.traits.packs_operands && !is_reused(axis) &&
        std::ranges::any_of(axis.reducers, sums_blocks)) {
      continue;
    }
    if (side == Side::Both && !axis.reducers.empty()) return "the reduction runs across its batch";
    if (side == Side::Both && stored.factor_of(id) == 1 && typical(axis.extent) >= kNarrowestLoad &&
        static_cast<double>(sides.rows * sides.columns) > kTrivialWork / 8) {
      return "its batch would be innermost in memory, so no two results of a tile would be neighbours";
    }
    if (side == Side::None) return "the kernel has an axis that the contraction lacks";
    if (is_reused(axis)) {
      if (is_run_time(axis.extent)) return "a row that is passed over twice may not fit in one tile";
      (side == Side::Lhs ? held_rows : held_columns) *= round_up_to_power_of_two(fixed(axis.extent));
    }
  }
  const int64_t independent = independent_points(space);
  if (target.traits.has_threads && typical(space.points(space.tiled_axes())) > independent * kLongestTileSide &&
      independent < int64_t{4} * target.chip.cores &&
      sides.products() > kTrivialWork * 2 * static_cast<double>(independent)) {
    return "too few programs would share its work";
  }
  const int64_t largest_tile = target.traits.largest_held_tile;
  // A tile's other side is never short.
  const int64_t longest_side = std::min(kLongestTileSide, largest_tile / 16);
  if (std::max(held_rows, held_columns) > longest_side || held_rows * held_columns > largest_tile) {
    return "a row that is passed over twice does not fit in one tile";
  }
  return std::nullopt;
}

bool matches(const Graph& graph, const Space& space) { return !computed<Contract>(graph, space).empty(); }

Refusal contraction_refusal(const Graph& graph, const Kernel& kernel, const Space& space, NodeId node,
                            const TargetMachine& target) {
  if (computed<Contract>(graph, space).size() > 1 && !(target.traits.packs_operands && has_twins(graph, space)))
    return "the kernel would hold two contractions";
  return product_refusal(graph, kernel, space, node, target);
}

std::vector<Schedule> schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  return contraction_schedules(graph, kernel, space, find_sides(graph, space).value_or(Sides{}), chip);
}

std::map<int, State> write(const AnchorSite& site) {
  const std::vector<int> all = computed<Contract>(site.graph, site.space);
  const State sums = write_dot_loop(site.builder, site.graph, site.space, all, site.schedule, site.placements,
                                    site.frame, site.evaluate);
  std::map<int, State> values;
  for (size_t i = 0; i < all.size(); ++i) values[all[i]] = {sums[i]};
  return values;
}

}  // namespace

Refusal product_refusal(const Graph& graph, const Kernel& kernel, const Space& space, NodeId node,
                        const TargetMachine& target) {
  for (const int id : operand_instances(graph, space)) {
    if (space[id].node == node && space[id].is_computed()) return "a contraction reads it many times";
  }
  if (graph[node].is<Reduce>()) return "the kernel's tiles are already set by a contraction";
  if (!is_contraction(graph[node])) return std::nullopt;
  return tile_refusal(graph, kernel.root, space, find_sides(graph, space).value_or(Sides{}), node, target);
}

const KernelKind kContractionKind{matches, contraction_refusal, schedules, write};

}  // namespace kw
