#include "compiler/fuse/refusal.h"

#include <algorithm>

#include "compiler/anchors/attention/attention.h"
#include "compiler/anchors/contraction/sides.h"
#include "compiler/tile/schedule.h"

namespace kw {

namespace {

using Refusal = std::optional<std::string>;

/// Work this small costs less than another launch.
constexpr double kTrivialWork = 1 << 17;
/// Rows in flight may be this many times the cache before fusing their two passes stops paying.
constexpr int64_t kUncachedRows = 8;
constexpr double kMostRecomputation = 1.3;
/// Elements that a load needs side by side to use whole sectors of memory.
constexpr int64_t kNarrowestLoad = 8;

bool is_on_grid(const Space& space, int axis) {
  const std::vector<int>& reducers = space.axes[axis].reducers;
  return reducers.empty() || reducers == std::vector{space.root};
}

/// How often the kernel evaluates a node, at generous sizes: once for each point that it depends on, in each program
/// that needs it.
double evaluations(const Space& space, NodeId node, bool across_programs) {
  double total = 0;
  for (const int id : space.instances_of(node)) {
    const Instance& instance = space[id];
    double count = 1;
    for (const int axis : space.tiled_axes()) {
      const bool owned = std::count(instance.own_axes.begin(), instance.own_axes.end(), axis) > 0;
      if (owned || instance.depends_on(axis) || (across_programs && is_on_grid(space, axis))) {
        count *= generous(space.axes[axis].extent);
      }
    }
    total += count;
  }
  return total;
}

/// Whether a node that passes `test` reaches `node` through elementwise work, and if allowed through reductions too.
template <class Test>
bool follows(const Graph& graph, NodeId node, bool through_reductions, const Test& test) {
  std::set<NodeId> waiting{graph[node].operands[0]};
  while (!waiting.empty()) {
    const Node& next = graph[waiting.extract(*waiting.rbegin()).value()];
    if (test(next)) return true;
    if (next.is<Map>() || next.is<View>() || next.is<Part>() || (through_reductions && next.is<Reduce>())) {
      waiting.insert(next.operands.begin(), next.operands.end());
    }
  }
  return false;
}

bool follows_contraction(const Graph& graph, NodeId node, bool through_reductions) {
  return follows(graph, node, through_reductions, is_contraction);
}

/// Whether `node` reduces a contraction along its batch, as it does to add up the slices of a long sum. No epilogue
/// can.
bool crosses_batch(const Graph& graph, NodeId node) {
  const Contract* how = graph[graph[node].operands[0]].as<Contract>();
  const std::vector<int>& axes = graph[node].as<Reduce>()->axes;
  return how != nullptr &&
         std::all_of(axes.begin(), axes.end(), [&](int axis) { return how->lhs.uses(axis) && how->rhs.uses(axis); });
}

/// The programs that a kernel could be spread over, if each took one position of the axes that it need not loop over.
int64_t independent_points(const Space& space) {
  std::vector<int> axes = space.tiled_axes();
  std::erase_if(axes, [&](int axis) { return !is_on_grid(space, axis); });
  return typical(space.points(axes));
}

/// What attention's loop cannot hold.
Refusal attention_refusal(const Graph& graph, const Space& space) {
  const std::vector<int> contractions = computed<Contract>(graph, space);
  const bool attends = std::any_of(contractions.begin(), contractions.end(), [&](int id) {
    return graph[space[id].node].as<Contract>()->anchor == Anchor::Attention;
  });
  if (!attends) return std::nullopt;
  if (!computed<Reduce>(graph, space).empty()) return "its epilogue cannot reduce";
  const std::optional<AttentionParts> parts = find_attention(graph, space);
  return parts && parts->result == space.root ? Refusal() : "only a change of layout can follow attention";
}

Refusal structure_refusal(const Graph& graph, const Space& space, const TargetMachine& target) {
  const std::vector<int> scans = computed<Scan>(graph, space);
  std::vector<int> anchors = computed<Contract>(graph, space);
  if (anchors.size() > 1 && !(target.traits.packs_operands && has_twins(graph, space)) && !find_attention(graph, space))
    return "the kernel would hold two contractions";
  for (const int id : computed<Reduce>(graph, space)) anchors.push_back(id);
  anchors.insert(anchors.end(), scans.begin(), scans.end());
  if (!scans.empty() && anchors.size() > 1) return "a scan shares a kernel only with elementwise work";
  for (const int id : anchors) {
    const std::vector<int>& uses = space[id].uses;
    if (std::any_of(uses.begin(), uses.end(), [&](int axis) { return space.axes[axis].chosen_by >= 0; })) {
      return "it is read at gathered positions";
    }
  }
  for (const int id : scans) {
    const Instance& scan = space[id];
    const int axis = (scan.position - scan.position.constant()).as_variable();
    const auto uses = [&](const Index& coordinate) { return coordinate.uses(axis); };
    if (axis < 0 || scan.position.constant() > 0 || std::count_if(scan.at.begin(), scan.at.end(), uses) != 1) {
      return "the scan would not be read in order from its start";
    }
  }
  return attention_refusal(graph, space);
}

Refusal contraction_refusal(const Graph& graph, NodeId root, const Space& space, const Sides& sides, NodeId node,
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

/// Whether `node` is part of a matmul of few rows that is computed once here, or a norm of such a matmul's input. Each
/// program computes that norm again, from a vector that it loads in any case.
bool suits_thin_matmul(const Graph& graph, const Space& space, NodeId node) {
  const ThinPart thin = graph[node].as<Reduce>()->thin;
  const double inputs = generous(element_count(graph[graph[node].operands[0]].shape));
  if (thin != ThinPart::None) {
    return evaluations(space, node, true) <= kMostRecomputation * inputs &&
           inputs <= kTrivialWork / 2 * static_cast<double>(independent_points(space));
  }
  const std::vector<int> reductions = computed<Reduce>(graph, space);
  const std::vector<int> instances = space.instances_of(node);
  return instances.size() == 1 && inputs <= kLargestHeldRow &&
         std::any_of(reductions.begin(), reductions.end(), [&](int id) {
           return graph[space[id].node].as<Reduce>()->thin == ThinPart::Products &&
                  space[id].own_axes == space[instances[0]].own_axes;
         });
}

Refusal reduction_refusal(const Graph& graph, const Kernel& kernel, NodeId node, const TargetMachine& target) {
  const Space& space = kernel.space;
  if (suits_thin_matmul(graph, space, node)) return std::nullopt;
  const Extent all_inputs = element_count(graph[graph[node].operands[0]].shape);
  const int64_t inputs = typical(all_inputs);
  const int64_t results = typical(element_count(graph[node].shape));
  const int64_t length = inputs / results;
  const double work = evaluations(space, node, true);
  const int64_t points = typical(space.points(space.tiled_axes()));
  if (points > 4 * inputs && static_cast<double>(points) > kTrivialWork && length > kLongestTileSide) {
    return "it reads too little for the kernel to wait for it";
  }
  const auto is_large = [&](const Node& earlier) {
    const Node& read = earlier.is<Reduce>() ? graph[earlier.operands[0]] : earlier;
    return (earlier.is<Reduce>() || is_contraction(earlier)) && generous(element_count(read.shape)) > kTrivialWork;
  };
  if (work <= kTrivialWork && length <= kLargestHeldRow && (length <= 8 || !follows(graph, node, true, is_large)))
    return std::nullopt;
  if (work > kMostRecomputation * generous(all_inputs)) return "it would be computed several times";

  const std::vector<int>& own = space[space.instances_of(node)[0]].own_axes;
  const Index largest = traffic_of(graph, kernel, space)[0].offset;
  const bool is_innermost = std::any_of(own.begin(), own.end(), [&](int axis) { return largest.factor_of(axis) == 1; });
  const int64_t width = is_innermost ? 1 : kNarrowestLoad;
  const bool normalises = std::any_of(own.begin(), own.end(), [&](int axis) { return is_reused(space.axes[axis]); });
  const bool fills_tiles = length <= kLongestTileSide && results >= int64_t{1024} * target.chip.cores;
  const bool only_merges =
      target.traits.has_threads && crosses_batch(graph, node) && computed<Reduce>(graph, space).size() == 1;
  if (normalises ? length * width > kLargestHeldRow && follows_contraction(graph, node, false)
                 : !fills_tiles && !only_merges && follows_contraction(graph, node, true)) {
    return "it is better taken in parts, in the contraction's epilogue";
  }
  if (normalises &&
      length * width * byte_size(graph[node].dtype) * target.chip.cores > kUncachedRows * target.chip.l2_bytes) {
    return "its rows are too long for a second pass to find them in the cache";
  }
  // Short rows take less time than the launch that a split would add.
  const bool is_brief =
      normalises && is_innermost && length <= kLargestHeldRow / 4 && work <= kTrivialWork && target.traits.has_threads;
  if (inputs > kLargestHeldRow / 4 && !is_brief &&
      independent_points(space) < target.chip.cores * width * (is_innermost ? 1 : 2) * 3 / 4) {
    return "it has too few rows to fill the chip unless it is split";
  }
  return std::nullopt;
}

/// The count of consecutive positions from zero that `index` takes once each, or 0 if it skips or repeats any.
Extent positions_covered(const Index& index) {
  std::vector<Index::Term> terms = index.terms();
  std::sort(terms.begin(), terms.end(),
            [](const auto& a, const auto& b) { return typical(a.factor) < typical(b.factor); });
  Extent covered = 1;
  for (const Index::Term& term : terms) {
    if (term.kind != Index::Kind::Variable || term.factor != covered) return 0;
    covered *= term.size;
  }
  return index.constant() == 0 ? covered : 0;
}

}  // namespace

Refusal refusal(const Graph& graph, const Kernel& kernel, NodeId node, const TargetMachine& target) {
  if (overwrites(graph, kernel.root) && (kernel.exact_space || template_anchor(graph, kernel.space) != Anchor::Tiles))
    return "the kernel overwrites a tensor, which a template or a fallback cannot";
  for (const Space* space : {&kernel.space, kernel.exact_space ? &*kernel.exact_space : &kernel.space}) {
    if (space->instances_of(node).empty()) return "only the fallback reads it";
    if (Refusal reason = structure_refusal(graph, *space, target)) return reason;
    for (const int id : operand_instances(graph, *space)) {
      if ((*space)[id].node == node && (*space)[id].is_computed()) return "a contraction reads it many times";
    }
    const std::optional<Sides> sides = find_sides(graph, *space);
    if (sides && is_contraction(graph[node])) {
      if (Refusal reason = contraction_refusal(graph, kernel.root, *space, *sides, node, target)) return reason;
    } else if (sides && graph[node].is<Reduce>()) {
      return "the kernel's tiles are already set by a contraction";
    }
  }
  if (Refusal reason = target.refusal(graph, kernel)) return reason;
  if (graph[node].is<Reduce>()) return reduction_refusal(graph, kernel, node, target);
  const double work = evaluations(kernel.space, node, graph[node].is<Scan>());
  if (!is_contraction(graph[node]) && work > std::max(kTrivialWork, 2 * generous(element_count(graph[node].shape)))) {
    return "it would be computed several times";
  }
  return std::nullopt;
}

bool covers_once(const Graph& graph, const Space& space, NodeId node) {
  const std::vector<int> instances = space.instances_of(node);
  if (instances.size() != 1) return false;
  const Coordinates& at = space[instances[0]].at;
  const Shape& shape = graph[node].shape;
  const std::vector<int> axes = variables_of(at);
  if (std::any_of(axes.begin(), axes.end(), [&](int axis) { return !space.axes[axis].is_tiled(); })) return false;
  size_t terms = 0;
  bool each_covered = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    terms += at[axis].terms().size();
    const Extent covered = positions_covered(at[axis]);
    each_covered = each_covered && covered != 0 && Index::variable(0, shape[axis]).stays_below(covered);
  }
  if (each_covered) return terms == axes.size();
  return space.guards.empty() && positions_covered(flatten(at, shape)) == element_count(shape);
}

}  // namespace kw
