#include "compiler/fuse/refusal.h"

#include <algorithm>
#include <limits>

#include "compiler/anchors/kinds.h"
#include "compiler/anchors/stream/depthwise.h"
#include "compiler/anchors/stream/runs.h"
#include "compiler/space/sides.h"
#include "compiler/space/workload.h"

namespace kw {

namespace {

/// Rows in flight may be this many times the cache before fusing their two passes stops paying.
constexpr int64_t kUncachedRows = 8;
/// Unrelated reductions each have axes of their own, and share one tile. Past this, some would go element by element.
constexpr double kMostUnrelatedPoints = 4096;
/// With all channels in a tile, each tap's weights pass through shared memory, which costs more than storing the sums.
constexpr int64_t kFewestTapsApart = 25;

/// From this many elements, a pass that is laid out badly costs more than another launch.
constexpr int64_t kLargeWork = int64_t{1} << 21;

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

/// Whether each of two reductions follows a reduced axis that the other does not, as those of a matrix's rows and of
/// its columns do, and they may be too long or too many to hold. However the loops were nested, one would be repeated
/// at every step.
bool has_crossed_loops(const Graph& graph, const Space& space, const TargetTraits& traits) {
  Extent held = 1;
  for (const Axis& axis : space.axes) held *= is_reused(axis) ? axis.extent : 1;
  const bool has_room = std::ranges::count_if(space.axes, is_reused) <= traits.most_tile_axes;
  if (has_room && !is_run_time(held) && fixed(held) <= kLargestHeldRow) return false;
  const auto follows_more = [&](int id, int other) {
    return std::ranges::any_of(
        space[id].uses, [&](int axis) { return !space.axes[axis].reducers.empty() && !space[other].depends_on(axis); });
  };
  const std::vector<int> reductions = computed<Reduce>(graph, space);
  return std::ranges::any_of(reductions, [&](int a) {
    return std::ranges::any_of(reductions, [&](int b) { return follows_more(a, b) && follows_more(b, a); });
  });
}

/// The points along the reduced axes that even a space's widest instance does not follow.
double unrelated_points(const Space& space) {
  const std::vector<int> axes = space.tiled_axes();
  double least = std::numeric_limits<double>::infinity();
  for (const Instance& instance : space.instances) {
    double others = 1;
    for (const int axis : axes) {
      const bool is_unrelated = !space.axes[axis].reducers.empty() && !instance.depends_on(axis) &&
                                std::ranges::count(instance.own_axes, axis) == 0;
      others *= is_unrelated ? static_cast<double>(typical(space.axes[axis].extent)) : 1;
    }
    least = std::min(least, others);
  }
  return least;
}

Refusal structure_refusal(const Graph& graph, const Space& space, const TargetTraits& traits) {
  const std::vector<int> scans = computed<Scan>(graph, space);
  std::vector<int> anchors = computed<Contract>(graph, space);
  for (const int id : computed<Reduce>(graph, space)) anchors.push_back(id);
  anchors.insert(anchors.end(), scans.begin(), scans.end());
  if (!scans.empty() && anchors.size() > 1) return "a scan shares a kernel only with elementwise work";
  if (unrelated_points(space) > kMostUnrelatedPoints) return "the kernel's tile has no room for one more reduction";
  if (has_crossed_loops(graph, space, traits)) return "a reduction would be repeated at every step of another's loop";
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
  if (const std::optional<RunAxes> runs = find_runs(graph, space); runs && instances.size() == 1) {
    const std::vector<int>& own = space[instances[0]].own_axes;
    std::vector<int> all;
    std::ranges::merge(runs->across, runs->within, std::back_inserter(all));
    if (own == runs->within || (own == all && inputs <= kLargestHeldRow)) return true;
  }
  return instances.size() == 1 && inputs <= kLargestHeldRow &&
         std::any_of(reductions.begin(), reductions.end(), [&](int id) {
           return graph[space[id].node].as<Reduce>()->thin == ThinPart::Products &&
                  space[id].own_axes == space[instances[0]].own_axes;
         });
}

/// Whether a reduction of `length` elements along these axes reads the kernel's largest tensor in short pieces, as a
/// group norm with a few channels to a group does where those are last. Each sector would go to several programs.
bool splits_sectors(const Graph& graph, const Kernel& kernel, const std::vector<int>& axes, int64_t length) {
  constexpr int64_t kSectorBytes = 32;
  const Space& space = kernel.space;
  const Traffic largest = traffic_of(graph, kernel, space)[0];
  int64_t piece = 1;
  for (size_t turn = 0; turn < axes.size(); ++turn) {
    const auto next = std::ranges::find_if(axes, [&](int axis) { return largest.offset.factor_of(axis) == piece; });
    if (next != axes.end()) piece *= typical(space.axes[*next].extent);
  }
  return piece * kSectorBytes < length && piece * largest.element_bytes < kSectorBytes;
}

/// Windows that slide along rows are quick only in a tile of such rows, whose threads each take all of their taps.
Refusal window_refusal(const Graph& graph, const Kernel& kernel, int reduction) {
  const Space& space = kernel.space;
  const std::optional<Index> image = row_windows(graph, space, reduction);
  if (!image) return std::nullopt;
  if (computed<Reduce>(graph, space).size() > 1) return "its windows want other tiles than the kernel's reduction";
  const Index stored = stored_offset(graph, kernel.root, space.root_at);
  const auto crosses_rows = [&](int axis) {
    return stored.factor_of(axis) == 1 && std::abs(typical(image->factor_of(axis))) > kNarrowestLoad;
  };
  if (std::ranges::any_of(space.tiled_axes(), crosses_rows)) return "its windows lie across the rows that are stored";
  return std::nullopt;
}

/// Whether the reduction has taken over axes in another order than its elements have, so that it must divide to find
/// each, as a group norm does in a kernel that stores channels last.
bool is_scrambled(const Graph& graph, const Space& space, int reduction) {
  const std::vector<int>& own = space[reduction].own_axes;
  return std::ranges::any_of(closure(space, reduction), [&](int id) {
    const auto divides_several = [&](const Index::Term& term) {
      return term.dividend && std::ranges::count_if(own, [&](int axis) { return term.dividend->uses(axis); }) > 1;
    };
    const Index offset = space[id].is_load ? flatten(space[id].at, graph[space[id].node].shape) : Index();
    return std::ranges::any_of(offset.terms(), divides_several);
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
  const std::optional<int> channels = depthwise_channels(graph, space, space.instances_of(node)[0]);
  if (channels && is_reused(space.axes[*channels]) && length >= kFewestTapsApart && target.traits.has_threads)
    return "its many taps want narrower tiles than a norm over its channels";
  if (target.traits.has_threads && inputs > kLargeWork) {
    if (Refusal reason = window_refusal(graph, kernel, space.instances_of(node)[0])) return reason;
    if (is_scrambled(graph, space, space.instances_of(node)[0])) return "it would read its elements out of order";
  }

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
  if (normalises && is_innermost && target.traits.has_threads && inputs > kNarrowestLoad * kLargestHeldRow * 8 &&
      splits_sectors(graph, kernel, own, length))
    return "its rows lie in pieces of less than a sector of memory";
  constexpr int64_t kWideLoad = 64;
  if (!is_innermost && !normalises && length > kLargestHeldRow / 16 && inputs > kLargestHeldRow * kLongestTileSide &&
      independent_points(space) < target.chip.cores * kWideLoad && target.traits.has_threads) {
    return "its columns would be read in narrow strips unless it is split";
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
  if (graph[node].is<View>() && kernel.space.instances_of(node).empty())
    return "it is a copy in the layout that is wanted";
  for (const Space* space : {&kernel.space, kernel.exact_space ? &*kernel.exact_space : &kernel.space}) {
    if (space->instances_of(node).empty()) return "only the fallback reads it";
    if (Refusal reason = structure_refusal(graph, *space, target.traits)) return reason;
    if (Refusal reason = kind_of(graph, *space).refusal(graph, kernel, *space, node, target)) return reason;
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
  // It may be computed, and so stored, before an axis that its value does not follow has a position.
  const auto is_followed = [&](int axis) {
    return space.axes[axis].is_tiled() && space[instances[0]].depends_on(axis);
  };
  if (!std::ranges::all_of(axes, is_followed)) return false;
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
