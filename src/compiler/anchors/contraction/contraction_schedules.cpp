#include "compiler/anchors/contraction/contraction_schedules.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "base/error.h"
#include "compiler/anchors/contraction/contraction_cost.h"

namespace kw {

namespace {

constexpr int64_t kFallbackArea = 4096;
constexpr size_t kMostSchedules = 24;
constexpr int64_t kLongestUnrolled = 320;
/// Phases and pooling windows are no longer than this.
constexpr int64_t kShortGroup = 8;

constexpr std::array<DotShape, 19> kDotShapes{{{64, 16},
                                               {64, 32},
                                               {64, 64},
                                               {64, 128},
                                               {64, 256},
                                               {128, 16},
                                               {128, 32},
                                               {128, 64},
                                               {128, 128},
                                               {128, 64, 8},
                                               {128, 128, 8},
                                               {128, 256, 8},
                                               {256, 16},
                                               {256, 32},
                                               {256, 64},
                                               {256, 32, 8},
                                               {256, 64, 8},
                                               {256, 128, 8},
                                               {512, 16, 8}}};

/// The left operand's innermost long group: an image's rows, or all its pixels if they were joined.
const Group& row_of(const std::vector<Group>& groups) {
  const auto found = std::find_if(groups.rbegin(), groups.rend(), [](const Group& group) {
    return group.side == Side::Lhs && group.extent >= kShortGroup;
  });
  return found != groups.rend() ? *found : groups.back();
}

class Scheduler {
 public:
  Scheduler(const Graph& graph, const Kernel& kernel, const Space& space, const Sides& sides, const Chip& chip)
      : sides_(sides),
        chip_(chip),
        cost_(graph, kernel, space, sides, chip),
        has_fixed_depth_(!is_run_time(space.points(space[sides.instance].own_axes))) {
    const Node& node = graph[space[sides.instance].node];
    groupings_.push_back(groups_of(graph, kernel, space, true));
    // Tiles of whole image rows find their pixels without dividing, at the price of the lanes past a row's end.
    std::vector<Group> by_rows = groups_of(graph, kernel, space, false);
    if (by_rows.size() > groupings_[0].size() && !std::has_single_bit<uint64_t>(row_of(by_rows).extent)) {
      groupings_.push_back(std::move(by_rows));
    }
    lhs_is_smaller_ =
        typical(element_count(graph[node.operands[0]].shape)) < typical(element_count(graph[node.operands[1]].shape));
  }

  std::vector<Schedule> all() const {
    std::vector<Schedule> found;
    for (const bool is_last_resort : {false, true}) {
      for (const DotShape& shape : kDotShapes) {
        for (const bool swapped : {false, true}) {
          for (const std::vector<Group>& groups : groupings_) {
            add_variants(groups, shape, swapped, false, is_last_resort, found);
            add_variants(groups, shape, swapped, true, is_last_resort, found);
          }
        }
      }
      if (!found.empty()) break;
    }
    ensure(!found.empty(), "a contraction has a schedule");
    std::stable_sort(found.begin(), found.end(),
                     [](const Schedule& a, const Schedule& b) { return a.estimated_seconds < b.estimated_seconds; });
    return found;
  }

  /// The best, with each further schedule of one tile shape moved back, since the estimate errs alike for them all.
  static std::vector<Schedule> varied(const std::vector<Schedule>& ranked) {
    std::map<std::string, int> alike;
    std::set<std::string> seen;
    std::multimap<double, Schedule> reranked;
    for (const Schedule& schedule : ranked) {
      if (!seen.insert(to_string(schedule)).second) continue;
      Schedule shape = schedule;
      shape.depth_block = shape.stages = 0;
      reranked.emplace(schedule.estimated_seconds * std::pow(1.2, alike[to_string(shape)]++), schedule);
    }
    std::vector<Schedule> best;
    for (const auto& [seconds, schedule] : reranked) {
      if (best.size() < kMostSchedules) best.push_back(schedule);
    }
    return best;
  }

 private:
  /// Shares `size` lanes out among one side's groups. Fails if a row that must be whole does not fit, or if the side
  /// is so short that a smaller dot would do.
  bool share_out(Schedule& schedule, Side side, int64_t size, bool may_pad, bool windows_in_tile) const {
    std::vector<Tiling*> tilings;
    for (auto it = schedule.tilings.rbegin(); it != schedule.tilings.rend(); ++it) {
      if (it->group.side == side) tilings.push_back(&*it);
    }
    std::vector<Group> groups;
    for (const Tiling& tiling : schedule.tilings) groups.push_back(tiling.group);
    const std::vector<int> row = row_of(groups).axes;
    const auto rank = [&](const Tiling* tiling) {
      const Group& group = tiling->group;
      const bool is_window = group.is_reduced && group.extent <= 2 * kShortGroup;
      if (group.is_reused) return std::pair{0, int64_t{0}};
      if (is_window ? windows_in_tile : tiling == &schedule.tilings.back()) return std::pair{1, int64_t{0}};
      if (is_window || group.extent <= kShortGroup) return std::pair{3, int64_t{0}};
      if (group.is_reduced && !group.may_split) return std::pair{2, int64_t{0}};
      return std::pair{2, group.axes == row ? std::numeric_limits<int64_t>::min() : -group.extent};
    };
    std::stable_sort(tilings.begin(), tilings.end(), [&](auto* a, auto* b) { return rank(a) < rank(b); });
    for (Tiling* tiling : tilings) {
      tiling->block = tiling->group.is_reused || tiling == tilings.back()
                          ? std::min(size, round_up_to_power_of_two(tiling->group.extent))
                          : block_for(tiling->group.extent, size, kShortGroup);
      if (tiling->group.is_reused && tiling->block < tiling->group.extent) return false;
      size /= tiling->block;
    }
    if (size == 1) return true;
    if (!may_pad || tilings.empty()) return false;
    tilings[0]->block *= size;
    return true;
  }

  void add_variants(const std::vector<Group>& groups, const DotShape& shape, bool swapped, bool windows_in_tile,
                    bool is_last_resort, std::vector<Schedule>& found) const {
    Schedule schedule;
    for (const Group& group : groups) schedule.tilings.push_back({group});
    for (Tiling& tiling : schedule.tilings) tiling.group.may_split &= tiling.group.side != Side::Both;
    schedule.warps = shape.warps;
    schedule.is_swapped = swapped;
    schedule.fastest = lhs_is_smaller_ ? Side::Lhs : Side::Rhs;
    const bool pads_rows = shape.rows == 64 || is_last_resort;
    const bool pads_columns = shape.columns == kSmallestDot || is_last_resort;
    if (!share_out(schedule, swapped ? Side::Rhs : Side::Lhs, shape.rows, pads_rows, windows_in_tile) ||
        !share_out(schedule, swapped ? Side::Lhs : Side::Rhs, shape.columns, pads_columns, windows_in_tile)) {
      return;
    }
    for (Tiling& tiling : schedule.tilings) {
      const bool is_looped = !tiling.group.may_split || tiling.group.extent <= 4 * kShortGroup * tiling.block;
      if (tiling.group.is_reduced && is_looped) tiling.steps = ceil_div(tiling.group.extent, tiling.block);
    }
    // A split reduction takes as long a run in each program as leaves the chip full.
    for (Tiling& tiling : schedule.tilings) {
      if (!tiling.group.may_split) continue;
      const int64_t tiles = ceil_div(tiling.group.extent, tiling.block);
      const int64_t programs = schedule.programs() / tiling.parts() * tiles;
      if (tiling.steps > 1 && schedule.programs() >= int64_t{16} * chip_.cores) continue;
      const int64_t steps = std::clamp<int64_t>(programs / (int64_t{24} * chip_.cores), 1, tiles);
      tiling.steps = ceil_div(tiles, ceil_div(tiles, steps));
    }
    const auto add = [&](int64_t depth_block, int stages) {
      schedule.depth_block = depth_block;
      schedule.stages = stages;
      const std::optional<double> seconds = cost_.seconds(schedule, shape, is_last_resort);
      if (seconds) found.emplace_back(schedule).estimated_seconds = *seconds;
    };
    const int64_t deepest = cost_.is_wide() ? 32 : (cost_.is_fp8() ? 128 : 64);
    const int64_t shallowest = cost_.is_fp8() ? 2 * kSmallestDot : kSmallestDot;
    // Loads run ahead only in the innermost loop, which must then be the one over scaled blocks.
    const bool sums_blocks = sums_over_batch(schedule) && has_fixed_depth_ && sides_.depth % shallowest == 0;
    const bool always_loops = !sums_blocks && (cost_.is_fp8() || cost_.has_twins() || !has_fixed_depth_);
    for (int64_t depth_block = shallowest; depth_block <= deepest && !sums_blocks; depth_block *= 2) {
      if (depth_block >= sides_.depth && !(always_loops && depth_block == shallowest)) break;
      for (const int stages : {3, 4, 2}) add(depth_block, stages);
    }
    if (always_loops || sides_.depth > kLongestUnrolled * deepest / 64) return;
    schedule.is_unrolled = true;
    const Schedule plain = schedule;
    // Weights that are gathered take so long to load that fewer, longer programs may pay.
    for (const int64_t per_core : cost_.is_gathered() ? FixedShape{24, 4} : FixedShape{24}) {
      schedule = plain;
      lengthen_programs(schedule, per_core);
      for (int64_t depth_block = deepest; depth_block >= shallowest; depth_block /= 2) {
        if (depth_block < deepest && (depth_block >= sides_.depth || cost_.is_wide())) continue;
        // Triton 3.6 makes illegal accesses of some unpipelined dots in which a warp group has more than 64 rows.
        if (schedule.tiles_in_a_program() > 1) {
          for (const int stages : {2, 3}) add(depth_block, stages);
        } else if (shape.rows <= int64_t{16} * shape.warps || is_last_resort) {
          add(depth_block, 1);
        }
      }
    }
  }

  /// Gives a program with no loop several tiles of the larger operand, so that it loads one while it multiplies
  /// another.
  void lengthen_programs(Schedule& schedule, int64_t per_core) const {
    if (schedule.tiles_in_a_program() > 1) return;
    Tiling* longest = nullptr;
    for (Tiling& tiling : schedule.tilings) {
      const bool streams =
          !tiling.group.is_reduced && tiling.group.side != schedule.fastest && tiling.group.side != Side::Both;
      if (streams && (longest == nullptr || tiling.parts() > longest->parts())) longest = &tiling;
    }
    if (longest == nullptr) return;
    const int64_t steps = std::clamp<int64_t>(schedule.programs() / (per_core * chip_.cores), 1, 16);
    longest->steps = ceil_div(longest->parts(), ceil_div(longest->parts(), steps));
  }

  const Sides& sides_;
  const Chip& chip_;
  ContractionCost cost_;
  bool has_fixed_depth_;
  std::vector<std::vector<Group>> groupings_;
  bool lhs_is_smaller_ = false;
};

/// A thin matmul with a program or two for each core reads at the memory's rate only with many steps on their way.
std::optional<Schedule> deepened(Schedule schedule, const Graph& graph, const Space& space, const Sides& sides,
                                 const Chip& chip) {
  const Instance& product = space[sides.instance];
  const bool is_alone = schedule.programs() <= chip.cores;
  schedule.depth_block = is_alone ? 128 : 64;
  schedule.stages = is_alone ? 4 : 5;
  int64_t lanes = 0;
  for (const Side side : {Side::Lhs, Side::Rhs}) {
    int64_t count = side == Side::Rhs && has_twins(graph, space) ? 2 : 1;
    for (const Tiling& tiling : schedule.tilings) count *= tiling.group.side == side ? tiling.block : 1;
    lanes += count;
  }
  const bool is_thin = byte_size(graph[graph[product.node].operands[1]].dtype) == 2 && product.operands.size() == 2 &&
                       product.own_axes.size() == 1 && sides.rows <= 64 && sides.columns >= int64_t{4} * chip.cores &&
                       sides.depth >= schedule.depth_block * schedule.stages && computed<Reduce>(graph, space).empty();
  const int64_t shared = 2 * lanes * schedule.depth_block * schedule.stages * (is_alone ? 1 : 2);
  const bool fits = schedule.programs() <= int64_t{2} * chip.cores && shared <= chip.shared_bytes_per_block * 9 / 10;
  // With a core to itself, it may start while the kernel before it ends (see tiler/overlap.cpp).
  if (is_alone)
    schedule.stages = std::max<int>(schedule.stages, 2 + chip.shared_bytes_per_block / 2 / (shared / schedule.stages));
  return is_thin && fits && !schedule.is_unrolled ? std::optional(schedule) : std::nullopt;
}

/// One that expands its weights wants several small programs on a core, and steps that each load a group's scale once.
std::optional<Schedule> for_expansion(const std::vector<Schedule>& ranked, const Graph& graph, const Space& space,
                                      const Sides& sides) {
  const Instance& weights = space[space[sides.instance].operands[1]];
  if (weights.is_load || !graph[weights.node].is<Map>() || byte_size(graph[weights.node].dtype) != 2 ||
      sides.rows > 64 || sides.depth % 128 != 0) {
    return std::nullopt;
  }
  for (Schedule schedule : ranked) {
    int64_t columns = 1;
    for (const Tiling& tiling : schedule.tilings) columns *= tiling.group.side == Side::Rhs ? tiling.block : 1;
    if (!schedule.is_swapped || columns != 64 || schedule.is_unrolled) continue;
    schedule.depth_block = 128;
    schedule.stages = 3;
    return schedule;
  }
  return std::nullopt;
}

}  // namespace

std::vector<Schedule> contraction_schedules(const Graph& graph, const Kernel& kernel, const Space& space,
                                            const Sides& sides, const Chip& chip) {
  std::vector<Schedule> best = Scheduler::varied(Scheduler(graph, kernel, space, sides, chip).all());
  std::optional<Schedule> thin = for_expansion(best, graph, space, sides);
  if (!thin) thin = deepened(best[0], graph, space, sides, chip);
  if (thin) best.insert(best.begin(), *thin);
  return best;
}

Schedule fallback_schedule(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  const Sides sides = find_sides(graph, space).value_or(Sides{});
  const std::vector<Schedule> all = Scheduler(graph, kernel, space, sides, chip).all();
  const auto size = [](const Schedule& schedule) {
    int64_t area = 1;
    for (const Tiling& tiling : schedule.tilings) area *= tiling.block;
    return std::tuple{std::max(area, kFallbackArea), schedule.is_unrolled, schedule.depth_block, schedule.stages};
  };
  return *std::min_element(all.begin(), all.end(),
                           [&](const Schedule& a, const Schedule& b) { return size(a) < size(b); });
}

std::vector<Narrowed> narrowed_axes(const Space& space, int contraction, const Schedule& schedule) {
  std::vector<Narrowed> narrowed;
  if (schedule.is_unrolled) return narrowed;
  std::set<int> uniform;
  for (const Tiling& tiling : schedule.tilings) {
    if (tiling.block == 1) uniform.insert(tiling.group.axes.begin(), tiling.group.axes.end());
  }
  Extent inner = space.points(space[contraction].own_axes);
  for (const int axis : space[contraction].own_axes) {
    inner /= space.axes[axis].extent;
    const std::vector<Bound>& bounds = space[space[contraction].operands[1]].bounds;
    const auto found = std::find_if(bounds.begin(), bounds.end(), [&](const Bound& bound) {
      if (!bound.value.is_fixed() || is_run_time(bound.limit)) return false;
      const Extent factor = bound.value.factor_of(axis);
      const std::vector<int> others =
          (bound.value - Index::variable(axis, space.axes[axis].extent) * factor).variables();
      return factor != 0 &&
             std::all_of(others.begin(), others.end(), [&](int other) { return uniform.contains(other); });
    });
    if (found == bounds.end() || !is_multiple(inner, schedule.depth_block)) break;
    narrowed.push_back({axis, *found});
  }
  return narrowed;
}

bool sums_over_batch(const Schedule& schedule) {
  return std::ranges::any_of(schedule.tilings,
                             [](const Tiling& it) { return it.group.side == Side::Both && it.steps > 1; });
}

FixedShape unrolled_blocks(int64_t depth, int64_t largest) {
  FixedShape blocks;
  for (int64_t left = ceil_div(depth, kSmallestDot) * kSmallestDot; left > 0; left -= largest) {
    while (largest > left) largest /= 2;
    blocks.push_back(largest);
  }
  return blocks;
}

}  // namespace kw
