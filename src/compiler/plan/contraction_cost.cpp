#include "compiler/plan/contraction_cost.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "compiler/plan/contraction_schedules.h"

namespace kw {

namespace {

constexpr int64_t kRegistersPerCore = 65536;
constexpr int64_t kMostRegisters = 255;

// What one core does in a cycle.
constexpr double kCyclesPerSecond = 1.7e9;
constexpr double kCacheBytes = 40;
constexpr double kGatheredElements = 12;
constexpr double kInstructions = 100;
constexpr double kDivisionInstructions = 8;
constexpr double kTileLatency = 2500;

}  // namespace

ContractionCost::ContractionCost(const Graph& graph, const Kernel& kernel, const Space& space, const Sides& sides,
                                 const Chip& chip)
    : space_(space), sides_(sides), chip_(chip) {
  const Node& node = graph[space[sides.instance].node];
  const Contract& how = *node.as<Contract>();
  const bool is_split = node.operands.size() == 4;
  is_wide_ = graph[node.operands[0]].dtype == DType::Float32 && how.precision <= Precision::Tf32;
  terms_ = is_split || (is_wide_ && how.precision == Precision::Float32) ? 3 : 1;
  element_bytes_ = byte_size(graph[node.operands[0]].dtype) * (is_split ? 2 : 1);
  vector_ = how.summed.back() % 8 == 0 ? 8 : 4;
  is_gathered_ = !how.is_packed && is_windowed(how.lhs, node.shape.size());
  for (const Traffic& access : traffic_of(graph, kernel, space)) bytes_ += access.bytes;
  const auto results = static_cast<double>(sides.rows * sides.columns * sides.batch);
  for (const Instance& instance : space.instances) {
    if (!instance.is_computed()) continue;
    const auto share = [&](const Instance& of) {
      return std::min(1.0, static_cast<double>(space.points(of.uses)) / results);
    };
    if (const Map* map = graph[instance.node].as<Map>()) instructions_ += instruction_count(map->op) * share(instance);
    const Reduce* reduce = graph[instance.node].as<Reduce>();
    if (reduce != nullptr && gives_pair(reduce->reducer) && share(space[instance.operands[0]]) > 0.5) {
      instructions_ += 6;
      ++pair_reductions_;
    }
  }
}

/// The summed positions that an average tile multiplies, padding included.
double ContractionCost::depth_run(const Schedule& schedule) const {
  const int64_t block = schedule.is_unrolled ? kSmallestDot : schedule.depth_block;
  auto depth = static_cast<double>(ceil_div(sides_.depth, block) * block);
  for (const auto& [axis, bound] : narrowed_axes(space_, sides_.instance, schedule)) {
    const auto reach = static_cast<double>(space_.axes[axis].extent * std::abs(bound.value.factor_of(axis)));
    depth *= std::min(1.0, static_cast<double>(bound.limit) / reach);
  }
  return depth;
}

/// Each thread divides to find each pixel that it loads, unless a tile is made of whole rows.
double ContractionCost::addressing_instructions(const Schedule& schedule) const {
  int64_t divisions = 0;
  for (const Tiling& tiling : schedule.tilings) {
    const auto is_odd = [&](int axis) { return !std::has_single_bit<uint64_t>(space_.axes[axis].extent); };
    const std::vector<int>& axes = tiling.group.axes;
    if (tiling.group.side == Side::Lhs) divisions += tiling.block * std::count_if(axes.begin() + 1, axes.end(), is_odd);
  }
  return static_cast<double>(divisions * (is_gathered_ ? 1 : schedule.depth_block / vector_)) * kDivisionInstructions;
}

std::optional<double> ContractionCost::seconds(const Schedule& schedule, const DotShape& shape, bool may_spill) const {
  const int64_t threads = int64_t{32} * shape.warps;
  const int64_t tiles_each = schedule.tiles_in_a_program();
  const int64_t accumulator = shape.rows * shape.columns / threads;
  const bool carries_tile = std::any_of(schedule.tilings.begin(), schedule.tilings.end(), [](const Tiling& it) {
    return it.group.is_reduced && it.steps > 1 && it.block == 1;
  });
  const bool holds_invariant = schedule.is_unrolled && tiles_each > 1;
  const double depth = depth_run(schedule);
  const int64_t buffered = schedule.is_unrolled ? static_cast<int64_t>(depth) : schedule.depth_block;
  const int64_t invariant = (schedule.fastest == Side::Rhs) == schedule.is_swapped ? shape.rows : shape.columns;
  const int64_t streamed = shape.rows + shape.columns - (holds_invariant ? invariant : 0);
  const int64_t in_registers = is_wide_ || is_gathered_ ? streamed * buffered * (terms_ > 1 ? 2 : 1) / threads : 0;
  const int64_t registers = accumulator * (1 + (terms_ > 1 ? 1 : 0) + (carries_tile ? 1 : 0)) + in_registers + 56;
  const int64_t shared = (streamed * schedule.stages + (holds_invariant ? invariant : 0) +
                          (is_wide_ ? shape.columns * (terms_ > 1 ? 2 : 1) : 0)) *
                             buffered * element_bytes_ +
                         (tiles_each > 1 ? std::min<int64_t>(shape.rows * shape.columns * 4, 16384) : 0);
  if ((registers > kMostRegisters && !may_spill) || shared > chip_.shared_bytes_per_block) return std::nullopt;
  const auto resident = static_cast<double>(std::clamp<int64_t>(
      std::min(chip_.shared_bytes_per_block / shared, kRegistersPerCore / (registers * threads)), 1, 6));

  const auto area = static_cast<double>(shape.rows * shape.columns);
  const double rate = (is_wide_ ? chip_.tf32_flops : chip_.half_flops) / 2 / chip_.cores / kCyclesPerSecond * 0.8;
  // A narrow dot waits for shared memory, which has to supply its rows however few columns there are.
  const double narrow =
      std::max(1.0, static_cast<double>(64 + shape.columns) / static_cast<double>(2 * shape.columns) * 1.2);
  const double multiplying = terms_ * area * depth / rate * narrow;
  const double loading =
      static_cast<double>(streamed) * depth * (is_gathered_ ? 1 / kGatheredElements : element_bytes_ / kCacheBytes);
  const auto tiles = static_cast<double>(schedule.programs() * tiles_each);
  const double storing = bytes_ / tiles / (chip_.memory_bytes_per_s / chip_.cores / kCyclesPerSecond);
  const double steps = schedule.is_unrolled ? 1 : depth / static_cast<double>(schedule.depth_block);
  const double pipelining = schedule.stages >= 3 || (schedule.is_unrolled && schedule.stages == 2) ? 1 : 1.15;
  const double looping = std::max(multiplying, loading) * pipelining + steps * 60 / resident;
  const double finishing =
      std::max(storing, (area * instructions_ + addressing_instructions(schedule)) / kInstructions);
  const double latency = holds_invariant && schedule.stages > 1 ? kTileLatency / 3 : kTileLatency;
  const double cycles = std::max(looping, finishing) + (std::min(looping, finishing) + latency) / resident;
  const double rounds =
      std::ceil(static_cast<double>(schedule.programs()) / chip_.cores) * static_cast<double>(tiles_each);
  return rounds * cycles / kCyclesPerSecond;
}

}  // namespace kw
