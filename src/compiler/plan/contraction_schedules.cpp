#include "compiler/plan/contraction_schedules.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "base/error.h"

namespace kw {

namespace {

constexpr int64_t kSmallestDot = 16;
constexpr int64_t kRegistersPerCore = 65536;
constexpr int64_t kFallbackArea = 4096;
constexpr size_t kMostSchedules = 80;
constexpr int64_t kLongestUnrolled = 320;
/// Phases and pooling windows are no longer than this.
constexpr int64_t kShortGroup = 8;

// What one core does in a cycle.
constexpr double kCyclesPerSecond = 1.7e9;
constexpr double kCacheBytes = 40;
constexpr double kGatheredElements = 12;
constexpr double kInstructions = 100;
constexpr double kDivisionInstructions = 8;
constexpr double kTileLatency = 2500;

/// A dot's shape, and the warps that share it.
struct DotShape {
  int64_t rows = 0;
  int64_t columns = 0;
  int warps = 4;
};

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
      : space_(space), sides_(sides), chip_(chip) {
    const Instance& contraction = space[sides.instance];
    const Node& node = graph[contraction.node];
    const Contract& how = *node.as<Contract>();
    groupings_.push_back(groups_of(graph, kernel, space, true));
    // Tiles of whole image rows find their pixels without dividing, at the price of the lanes past a row's end.
    std::vector<Group> by_rows = groups_of(graph, kernel, space, false);
    if (by_rows.size() > groupings_[0].size() && !std::has_single_bit<uint64_t>(row_of(by_rows).extent)) {
      groupings_.push_back(std::move(by_rows));
    }
    const bool is_split = node.operands.size() == 4;
    is_wide_ = graph[node.operands[0]].dtype == DType::Float32 && how.precision <= Precision::Tf32;
    terms_ = is_split || (is_wide_ && how.precision == Precision::Float32) ? 3 : 1;
    element_bytes_ = byte_size(graph[node.operands[0]].dtype) * (is_split ? 2 : 1);
    vector_ = how.summed.back() % 8 == 0 ? 8 : 4;
    is_gathered_ = !how.is_packed && is_windowed(how.lhs, node.shape.size());
    lhs_is_smaller_ = element_count(graph[node.operands[0]].shape) < element_count(graph[node.operands[1]].shape);
    for (const Traffic& access : traffic_of(graph, kernel, space)) bytes_ += access.bytes;
    const auto results = static_cast<double>(sides.rows * sides.columns * sides.batch);
    for (const Instance& instance : space.instances) {
      const double share = std::min(1.0, static_cast<double>(space.points(instance.uses)) / results);
      if (const Map* map = graph[instance.node].as<Map>(); map != nullptr && instance.is_computed()) {
        instructions_ += instruction_count(map->op) * share;
      }
    }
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
  bool share_out(Schedule& schedule, Side side, int64_t size, int64_t smallest, bool windows_in_tile) const {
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
      tiling->block = tiling->group.is_reused || tiling == tilings.back() ? std::min(size, round_up_to_power_of_two(tiling->group.extent))
                                                                          : block_for(tiling->group.extent, size, kShortGroup);
      if (tiling->group.is_reused && tiling->block < tiling->group.extent) return false;
      size /= tiling->block;
    }
    if (size == 1) return true;
    if (smallest == 0 || tilings.empty()) return false;
    tilings[0]->block *= size;
    return true;
  }

  void add_variants(const std::vector<Group>& groups, const DotShape& shape, bool swapped, bool windows_in_tile, bool is_last_resort,
                    std::vector<Schedule>& found) const {
    Schedule schedule;
    for (const Group& group : groups) schedule.tilings.push_back({group});
    schedule.warps = shape.warps;
    schedule.is_swapped = swapped;
    schedule.fastest = lhs_is_smaller_ ? Side::Lhs : Side::Rhs;
    const int64_t pads_rows = shape.rows == 64 || is_last_resort ? 1 : 0;
    const int64_t pads_columns = shape.columns == kSmallestDot || is_last_resort ? 1 : 0;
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
    const auto add = [&](Schedule variant, int64_t depth_block, int stages) {
      variant.depth_block = depth_block;
      variant.stages = stages;
      variant.estimated_seconds = estimate(variant, shape, is_last_resort);
      if (variant.estimated_seconds > 0) found.push_back(std::move(variant));
    };
    for (const int64_t depth_block : {16, 32, 64}) {
      if (depth_block > (is_wide_ ? 32 : 64) || depth_block >= sides_.depth) continue;
      for (const int stages : {3, 4, 2}) add(schedule, depth_block, stages);
    }
    if (sides_.depth > (is_wide_ ? kLongestUnrolled / 2 : kLongestUnrolled)) return;
    schedule.is_unrolled = true;
    lengthen_programs(schedule);
    for (const int stages : {2, 3, 1}) {
      if (stages == 1 || tiles_in_a_program(schedule) > 1) add(schedule, is_wide_ ? 32 : 64, stages);
    }
  }

  static int64_t tiles_in_a_program(const Schedule& schedule) {
    int64_t count = 1;
    for (const Tiling& tiling : schedule.tilings) count *= tiling.steps;
    return count;
  }

  /// Gives a program with no loop several tiles of the larger operand, so that it loads one while it multiplies
  /// another.
  void lengthen_programs(Schedule& schedule) const {
    if (tiles_in_a_program(schedule) > 1) return;
    Tiling* longest = nullptr;
    for (Tiling& tiling : schedule.tilings) {
      const bool streams =
          !tiling.group.is_reduced && tiling.group.side != schedule.fastest && tiling.group.side != Side::Both;
      if (streams && (longest == nullptr || tiling.parts() > longest->parts())) longest = &tiling;
    }
    if (longest == nullptr) return;
    const int64_t steps = std::clamp<int64_t>(schedule.programs() / (int64_t{24} * chip_.cores), 1, 16);
    longest->steps = ceil_div(longest->parts(), ceil_div(longest->parts(), steps));
  }

  /// The summed positions that an average tile multiplies, padding included.
  double depth_run(const Schedule& schedule) const {
    if (schedule.is_unrolled) return static_cast<double>(ceil_div(sides_.depth, kSmallestDot) * kSmallestDot);
    double depth = static_cast<double>(ceil_div(sides_.depth, schedule.depth_block) * schedule.depth_block);
    for (const Narrowed& narrowed : narrowed_axes(space_, sides_.instance, schedule)) {
      const auto reach = static_cast<double>(space_.axes[narrowed.axis].extent *
                                             std::abs(narrowed.bound.value.factor_of(narrowed.axis)));
      depth *= std::min(1.0, static_cast<double>(narrowed.bound.limit) / reach);
    }
    return depth;
  }

  /// Seconds, or 0 for a schedule that does not fit in a core's registers and shared memory.
  double estimate(const Schedule& schedule, const DotShape& shape, bool may_spill) const {
    const int64_t threads = int64_t{32} * shape.warps;
    const int64_t tiles_each = tiles_in_a_program(schedule);
    const int64_t accumulator = shape.rows * shape.columns / threads;
    const bool carries_tile = std::any_of(schedule.tilings.begin(), schedule.tilings.end(), [](const Tiling& it) {
      return it.group.is_reduced && it.steps > 1 && it.block == 1;
    });
    const bool holds_invariant = schedule.is_unrolled && tiles_each > 1;
    const auto depth = depth_run(schedule);
    const int64_t buffered = schedule.is_unrolled ? static_cast<int64_t>(depth) : schedule.depth_block;
    const int64_t invariant = (schedule.fastest == Side::Rhs) == schedule.is_swapped ? shape.rows : shape.columns;
    const int64_t streamed = shape.rows + shape.columns - (holds_invariant ? invariant : 0);
    const int64_t in_registers = is_wide_ || is_gathered_ ? streamed * buffered * (terms_ > 1 ? 2 : 1) / threads : 0;
    const int64_t registers = accumulator * (1 + (terms_ > 1 ? 1 : 0) + (carries_tile ? 1 : 0)) + in_registers + 56;
    const int64_t shared = (streamed * schedule.stages + (holds_invariant ? invariant : 0) +
                            (is_wide_ ? shape.columns * (terms_ > 1 ? 2 : 1) : 0)) *
                               buffered * element_bytes_ +
                           (tiles_each > 1 ? std::min<int64_t>(shape.rows * shape.columns * 4, 16384) : 0);
    if ((registers > 255 && !may_spill) || shared > chip_.shared_bytes_per_block) return 0;
    const double resident = static_cast<double>(std::clamp<int64_t>(
        std::min(chip_.shared_bytes_per_block / shared, kRegistersPerCore / (registers * threads)), 1, 6));

    const auto area = static_cast<double>(shape.rows * shape.columns);
    const double rate = (is_wide_ ? chip_.tf32_flops : chip_.half_flops) / 2 / chip_.cores / kCyclesPerSecond * 0.8;
    // A narrow dot waits for shared memory, which has to supply its rows however few columns there are.
    const double narrow =
        std::max(1.0, static_cast<double>(64 + shape.columns) / static_cast<double>(2 * shape.columns) * 1.2);
    const double multiplying = terms_ * area * depth / rate * narrow;
    const double loading =
        static_cast<double>(streamed) * depth * (is_gathered_ ? 1 / kGatheredElements : element_bytes_ / kCacheBytes);
    const double tiles = static_cast<double>(schedule.programs() * tiles_each);
    const double storing = bytes_ / tiles / (chip_.memory_bytes_per_s / chip_.cores / kCyclesPerSecond);
    const double steps = schedule.is_unrolled ? 1 : depth / static_cast<double>(schedule.depth_block);
    const double pipelining = schedule.stages >= 3 || (schedule.is_unrolled && schedule.stages == 2) ? 1 : 1.15;
    const double looping = std::max(multiplying, loading) * pipelining + steps * 60 / resident;
    // Each thread divides to find each pixel that it loads, unless a tile is made of whole rows.
    double pixels = 0;
    for (const Tiling& tiling : schedule.tilings) {
      const auto is_odd = [&](int axis) { return !std::has_single_bit<uint64_t>(space_.axes[axis].extent); };
      const auto divisions = std::count_if(tiling.group.axes.begin() + 1, tiling.group.axes.end(), is_odd);
      if (tiling.group.side == Side::Lhs) pixels += static_cast<double>(tiling.block * divisions);
    }
    const double addressing = pixels * kDivisionInstructions * static_cast<double>(is_gathered_ ? 1 : schedule.depth_block / vector_);
    const double finishing = std::max(storing, (area * instructions_ + addressing) / kInstructions);
    const double latency = holds_invariant && schedule.stages > 1 ? kTileLatency / 3 : kTileLatency;
    const double cycles = std::max(looping, finishing) + (std::min(looping, finishing) + latency) / resident;
    const double rounds =
        std::ceil(static_cast<double>(schedule.programs()) / chip_.cores) * static_cast<double>(tiles_each);
    return rounds * cycles / kCyclesPerSecond;
  }

  const Space& space_;
  const Sides& sides_;
  const Chip& chip_;
  std::vector<std::vector<Group>> groupings_;
  bool is_wide_ = false;      ///< multiplies float32 tiles, which pass through registers
  bool is_gathered_ = false;  ///< loads one element at a time
  bool lhs_is_smaller_ = false;
  int64_t vector_ = 8;  ///< elements in one load of a packed operand
  int terms_ = 1;
  int element_bytes_ = 2;
  double bytes_ = 0;
  double instructions_ = 4;
};

}  // namespace

std::vector<Schedule> contraction_schedules(const Graph& graph, const Kernel& kernel, const Space& space,
                                            const Sides& sides, const Chip& chip) {
  return Scheduler::varied(Scheduler(graph, kernel, space, sides, chip).all());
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
  int64_t inner = space.points(space[contraction].own_axes);
  for (const int axis : space[contraction].own_axes) {
    inner /= space.axes[axis].extent;
    const std::vector<Bound>& bounds = space[space[contraction].operands[1]].bounds;
    const auto found = std::find_if(bounds.begin(), bounds.end(), [&](const Bound& bound) {
      const int64_t factor = bound.value.factor_of(axis);
      const std::vector<int> others =
          (bound.value - Index::variable(axis, space.axes[axis].extent) * factor).variables();
      return factor != 0 &&
             std::all_of(others.begin(), others.end(), [&](int other) { return uniform.contains(other); });
    });
    if (found == bounds.end() || inner % schedule.depth_block != 0) break;
    narrowed.push_back({axis, *found});
  }
  return narrowed;
}

Shape unrolled_blocks(int64_t depth, int64_t largest) {
  Shape blocks;
  for (int64_t left = ceil_div(depth, kSmallestDot) * kSmallestDot; left > 0; left -= largest) {
    while (largest > left) largest /= 2;
    blocks.push_back(largest);
  }
  return blocks;
}

}  // namespace kw
