#include "compiler/targets/ascend/npu_schedules.h"

#include <algorithm>

#include "compiler/anchors/contraction/contraction_cost.h"
#include "compiler/targets/ascend/npu_footprint.h"
#include "compiler/tiler/tiler.h"

namespace kw {

namespace {

constexpr int64_t kLargestTile = 8192;
/// Less work than this is not worth waking another core for.
constexpr int64_t kSmallestShare = 2048;
constexpr int64_t kShortestSplit = 8;
constexpr size_t kMostSchedules = 3;
constexpr double kLaunchSeconds = 5e-6;

int64_t tiles_of(const Tiling& tiling) { return ceil_div(tiling.group.extent, tiling.block); }

class NpuScheduler {
 public:
  NpuScheduler(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip, const NpuLimits& limits)
      : graph_(graph), kernel_(kernel), space_(space), chip_(chip), limits_(limits), sides_(find_sides(graph, space)) {
    double bytes = 0;
    for (const Traffic& access : traffic_of(graph, kernel, space)) {
      addresses_.push_back(access.offset);
      bytes += access.bytes;
    }
    int narrowest = byte_size(DType::Float32);
    for (const Instance& instance : space.instances) {
      for (const Bound& bound : sides_ ? std::vector<Bound>{} : instance.bounds) addresses_.push_back(bound.value);
      if (instance.is_load) narrowest = std::min(narrowest, byte_size(graph[instance.node].dtype));
    }
    aligned_ = limits.vector_row_bytes / std::min(narrowest, byte_size(graph[kernel.root].dtype));
    for (const Group& group : groups_of(graph, kernel, space, sides_.has_value())) add_boxes(group);
    const double multiplying = sides_ ? 2 * sides_->products() / chip.tf32_flops : 0;
    seconds_ = kLaunchSeconds + std::max(bytes / chip.memory_bytes_per_s, multiplying);
  }

  std::vector<Schedule> run() const {
    std::vector<Schedule> found;
    Schedule schedule;
    for (int64_t room = sides_ ? 2 * kLargestTile : largest_useful_tile(); room >= 1; room /= 2) {
      schedule = sides_ ? around_dot(room) : streaming(room);
      if (!found.empty() || fits(schedule)) found.push_back(schedule);
      if (found.size() == kMostSchedules) break;
    }
    // The estimate errs high, so the smallest tile may fit all the same.
    return found.empty() ? std::vector{schedule} : found;
  }

 private:
  /// Cuts a group wherever finding an element would take a division, which would make its transfers scalar loops.
  void add_boxes(const Group& group) {
    std::vector<Tiling> boxes;
    for (auto axis = group.axes.rbegin(); axis != group.axes.rend(); ++axis) {
      const auto runs_on = [&](const Index& address) {
        const int inner = boxes.back().group.axes[0];
        return address.factor_of(*axis) == address.factor_of(inner) * fixed(space_.axes[inner].extent);
      };
      const bool is_short = sides_ && !boxes.empty() && boxes.back().group.extent < kSmallestDot;
      if (boxes.empty() || !(is_short || std::all_of(addresses_.begin(), addresses_.end(), runs_on))) {
        Group& box = boxes.emplace_back(Tiling{group}).group;
        box.axes.clear();
        box.extent = 1;
        box.is_stored_innermost = group.is_stored_innermost && boxes.size() == 1;
      }
      Group& box = boxes.back().group;
      box.axes.insert(box.axes.begin(), *axis);
      box.extent *= fixed(space_.axes[*axis].extent);
    }
    blank_.tilings.insert(blank_.tilings.end(), boxes.rbegin(), boxes.rend());
  }

  /// No larger than leaves every core a tile, unless a row that is passed over twice can then be held whole.
  int64_t largest_useful_tile() const {
    int64_t held = 1;
    for (const Tiling& tiling : blank_.tilings)
      held *= tiling.group.is_reused ? round_up_to_power_of_two(tiling.group.extent) : 1;
    const int64_t share = round_up_to_power_of_two(ceil_div(fixed(space_.points(space_.tiled_axes())), chip_.cores));
    return std::min(kLargestTile, std::max({kSmallestShare, share, held}));
  }

  /// The groups in the order in which they are given lanes. The first is the tile's last axis.
  std::vector<Tiling*> by_claim(Schedule& schedule) const {
    std::vector<Tiling*> order;
    for (auto it = schedule.tilings.rbegin(); it != schedule.tilings.rend(); ++it) order.push_back(&*it);
    // A window too short to fill an aligned row is looped over, so that the axis it slides along is the last.
    while (order.size() > 1 && order[0]->group.is_reduced && !order[0]->group.is_reused &&
           order[0]->group.extent < aligned_) {
      order.erase(order.begin());
    }
    const auto rank = [](const Tiling* it) {
      return it->group.is_reused ? 0 : (it->group.is_stored_innermost ? 1 : (it->group.is_reduced ? 2 : 3));
    };
    if (!order.empty())
      std::stable_sort(order.begin() + 1, order.end(), [&](auto* a, auto* b) { return rank(a) < rank(b); });
    order.resize(std::min<size_t>(order.size(), kMostTileAxes));
    return order;
  }

  Schedule streaming(int64_t room) const {
    Schedule schedule = blank_;
    const std::vector<Tiling*> order = by_claim(schedule);
    for (size_t i = 0; i < order.size(); ++i) {
      const Group& group = order[i]->group;
      int64_t most = room;
      if (i == 0 && order.size() > 1 && !group.is_reused) {
        // The next axis gets its share if it is reduced, or contiguous in another tensor.
        const Group& next = order[1]->group;
        const int64_t wanted = next.is_reduced || next.is_stored_innermost ? round_up_to_power_of_two(next.extent) : 1;
        most = std::max(room / wanted, std::min(room, next.is_reused ? 2 * aligned_ : 8 * aligned_));
      }
      order[i]->block = std::max(std::min(round_up_to_power_of_two(group.extent), most), i == 0 ? aligned_ : 1);
      room /= order[i]->block;
    }
    return finished(std::move(schedule), chip_.cores);
  }

  /// A side's rows that must be whole, and its innermost long group, share `lanes`.
  static void give_lanes(Schedule& schedule, Side side, int64_t lanes) {
    Tiling* free = nullptr;
    Tiling* last = nullptr;
    int64_t taken = 1;
    for (Tiling& tiling : schedule.tilings) {
      if (tiling.group.side != side) continue;
      if (tiling.group.is_reused) {
        taken *= tiling.block = round_up_to_power_of_two(tiling.group.extent);
        last = &tiling;
      } else if (free == nullptr || tiling.group.extent >= std::min(kSmallestDot, free->group.extent)) {
        free = &tiling;
      }
    }
    if (free != nullptr && taken < kSmallestDot) {
      taken *= free->block = std::clamp<int64_t>(lanes / taken, 1, round_up_to_power_of_two(free->group.extent));
      last = free;
    }
    if (last != nullptr && taken < kSmallestDot) last->block *= kSmallestDot / taken;
  }

  /// The dot's columns are the side that the result is contiguous along, and as long as a full-speed row if they can.
  Schedule around_dot(int64_t room) const {
    const int64_t full_row = limits_.cube_row_bytes / byte_size(DType::Float32);
    const int64_t columns = std::clamp(room / (2 * kSmallestDot), kSmallestDot, full_row);
    Schedule schedule = blank_;
    const auto last = std::find_if(schedule.tilings.rbegin(), schedule.tilings.rend(),
                                   [](const Tiling& it) { return it.group.side != Side::Both; });
    schedule.is_swapped = last != schedule.tilings.rend() && last->group.side == Side::Lhs;
    give_lanes(schedule, schedule.is_swapped ? Side::Lhs : Side::Rhs, columns);
    give_lanes(schedule, schedule.is_swapped ? Side::Rhs : Side::Lhs, std::max(room / columns, kSmallestDot));
    schedule.depth_block =
        std::max(kSmallestDot, std::min({round_up_to_power_of_two(sides_->depth), full_row, room / columns}));
    return finished(std::move(schedule), limits_.cube_cores);
  }

  /// Loops over what is reduced, and where there are fewer tiles than cores, shares a long reduction among them.
  Schedule finished(Schedule schedule, int64_t cores) const {
    for (Tiling& tiling : schedule.tilings) tiling.steps = tiling.group.is_reduced ? tiles_of(tiling) : 1;
    int64_t steps = 1;
    for (const Tiling& tiling : schedule.tilings) steps *= tiling.group.may_split ? tiling.steps : 1;
    int64_t parts = steps < kShortestSplit ? 1 : std::min(cores / schedule.programs(), steps / 2);
    for (Tiling& tiling : schedule.tilings) {
      if (!tiling.group.may_split || parts < 2) continue;
      tiling.steps = ceil_div(tiling.steps, std::min(parts, tiling.steps));
      parts /= tiling.parts();
    }
    schedule.is_row_major = schedule.moves_boxes = true;
    schedule.estimated_seconds = seconds_;
    return schedule;
  }

  bool fits(const Schedule& schedule) const {
    const Names unnamed{std::vector<std::string>(graph_.nodes.size()), std::vector<std::string>(graph_.nodes.size())};
    const tile::Program program = tile_kernel(graph_, kernel_, space_, schedule, unnamed, {}, chip_).program;
    return npu_footprint(program, limits_).fits(limits_);
  }

  const Graph& graph_;
  const Kernel& kernel_;
  const Space& space_;
  const Chip& chip_;
  const NpuLimits& limits_;
  std::optional<Sides> sides_;
  std::vector<Index> addresses_;  ///< offsets and bounds that a box must be strided in
  int64_t aligned_ = 1;           ///< elements of the narrowest tensor in an aligned row
  Schedule blank_;
  double seconds_ = 0;
};

}  // namespace

std::vector<Schedule> npu_schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  return NpuScheduler(graph, kernel, space, chip, chip.npu.value_or(NpuLimits{})).run();
}

std::set<int> operators_beyond(const NpuLimits& limits, const Graph& graph) {
  std::set<int> found;
  if (limits.has_float64) return found;
  const auto is_double = [&](NodeId id) { return graph[id].dtype == DType::Float64; };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const std::vector<NodeId>& operands = graph[id].operands;
    if (graph[id].source >= 0 && (is_double(id) || std::any_of(operands.begin(), operands.end(), is_double)))
      found.insert(graph[id].source);
  }
  return found;
}

}  // namespace kw
