#include "compiler/anchors/contraction/contraction_cost.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "compiler/anchors/contraction/contraction_schedules.h"
#include "compiler/anchors/contraction/scaled_blocks.h"
#include "compiler/anchors/contraction/widened.h"
#include "compiler/ir/operations.h"

namespace kw {

namespace {

constexpr int64_t kRegistersPerCore = 65536;
constexpr int64_t kMostRegisters = 255;

// What one core does in a cycle, and how many cycles it waits: fitted to 1,460 timed schedules on an H100.
constexpr double kCyclesPerSecond = 1.7e9;
constexpr double kMatrixShare = 0.75;
constexpr double kMemoryShare = 0.93;
constexpr double kCacheBytes = 59;
constexpr double kGatheredElements = 2.9;
constexpr double kKeptElementCycles = 2;
constexpr double kInstructions = 67;
constexpr double kDivisionInstructions = 8;
constexpr double kShuffleInstructions = 0.3;
constexpr double kTileLatency = 1700;
constexpr double kPrefetchedTileLatency = 780;
constexpr double kStepLatency = 62;
constexpr double kExposedShare = 1.57;
/// Four warps that hold a tile of 128 by 128 spill in an epilogue of this many instructions for each result.
constexpr double kLongEpilogue = 24;
constexpr double kSpillingEpilogue = 1.1;
/// A loop over a convolution's taps is this much quicker with the pixels as its columns, but in the largest tiles.
constexpr double kSwappedConvolution = 0.96;
/// Waits shrink with this power of the number of programs on a core.
constexpr double kHiding = 0.64;

/// The rounds of shuffles that reducing along a dot's rows takes: unlike its columns, they lie in different threads.
double shuffle_rounds(const Schedule& schedule) {
  int64_t longest = 1;
  for (const Tiling& tiling : schedule.tilings) {
    if (tiling.group.is_reduced && schedule.gives_rows(tiling.group.side)) longest = std::max(longest, tiling.block);
  }
  return std::log2(static_cast<double>(longest));
}

}  // namespace

ContractionCost::ContractionCost(const Graph& graph, const Kernel& kernel, const Space& space, const Sides& sides,
                                 const Chip& chip)
    : space_(space), sides_(sides), chip_(chip) {
  const Node& node = graph[space[sides.instance].node];
  const Contract& how = *node.as<Contract>();
  const bool is_split = node.operands.size() == 4;
  is_wide_ = graph[node.operands[0]].dtype == DType::Float32 && how.precision <= Precision::Tf32;
  is_rounded_ = how.is_rounded;
  has_pixels_ = how.is_packed && is_windowed(how.lhs, node.shape.size());
  terms_ = is_split || is_full_float32(graph, node) ? 3 : 1;
  element_bytes_ = byte_size(graph[node.operands[0]].dtype) * (is_split ? 2 : 1);
  twins_ = kw::has_twins(graph, space) ? 2 : 1;
  is_promoted_ = terms_ > 1 || element_bytes_ == 1;
  const std::vector<int>& factors = space[sides.instance].operands;
  if (is_full_float32(graph, node) && factors.size() == 2 && how.summed.size() == 1 &&
      std::ranges::count(factor_types(graph, space, factors[0], factors[1]), DType::Float32) == 0) {
    is_wide_ = false;
    terms_ = 1;
    element_bytes_ = 2;
  }
  vector_ = is_multiple(how.summed.back(), 8) ? 8 : 4;
  is_gathered_ = !how.is_packed && is_windowed(how.lhs, node.shape.size()) &&
                 !has_scaled_blocks(graph, space[sides.instance].node);
  const std::vector<int>& summed = space[sides.instance].own_axes;
  for (size_t side = 0; side < 2 && summed.size() == 1 && !is_gathered_; ++side) {
    const Instance& factor = space[factors[side]];
    is_across_.at(side) = factor.is_load && flatten(factor.at, graph[factor.node].shape).factor_of(summed[0]) != 1;
  }
  for (const Traffic& access : traffic_of(graph, kernel, space)) bytes_ += access.bytes;
  const auto results = static_cast<double>(sides.rows * sides.columns * sides.batch);
  for (const Instance& instance : space.instances) {
    if (!instance.is_computed()) continue;
    const auto share = [&](const Instance& of) {
      return std::min(1.0, static_cast<double>(typical(space.points(of.uses))) / results);
    };
    if (const Map* map = graph[instance.node].as<Map>())
      instructions_ += info_of(map->op).instructions * share(instance);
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
    const auto reach = static_cast<double>(std::abs(fixed(space_.axes[axis].extent * bound.value.factor_of(axis))));
    depth *= std::min(1.0, static_cast<double>(fixed(bound.limit)) / reach);
  }
  return depth;
}

/// Each thread divides to find each pixel that it loads, unless a tile is made of whole rows.
double ContractionCost::addressing_instructions(const Schedule& schedule) const {
  int64_t divisions = 0;
  for (const Tiling& tiling : schedule.tilings) {
    const auto is_odd = [&](int axis) { return !std::has_single_bit<uint64_t>(typical(space_.axes[axis].extent)); };
    const std::vector<int>& axes = tiling.group.axes;
    if (tiling.group.side == Side::Lhs) divisions += tiling.block * std::count_if(axes.begin() + 1, axes.end(), is_odd);
  }
  return static_cast<double>(divisions * (is_gathered_ ? 1 : schedule.depth_block / vector_)) * kDivisionInstructions;
}

ContractionCost::Footprint ContractionCost::footprint(const Schedule& schedule, const DotShape& shape) const {
  const int64_t threads = int64_t{32} * shape.warps;
  const bool loops = schedule.tiles_in_a_program() > 1;
  const int64_t buffered = schedule.is_unrolled ? static_cast<int64_t>(depth_run(schedule)) : schedule.depth_block;
  const int64_t invariant = schedule.gives_rows(schedule.fastest) ? shape.rows : shape.columns;
  const int64_t held = schedule.is_unrolled && loops && !sums_over_batch(schedule) ? invariant : 0;
  const int64_t halves = terms_ > 1 ? 2 : 1;

  Footprint needs{shape.rows + shape.columns + (twins_ - 1) * (schedule.is_swapped ? shape.rows : shape.columns) - held,
                  held};
  const bool rounds_rows = is_wide_ && !is_rounded_.at(schedule.is_swapped ? 1 : 0);
  const bool rounds_columns = is_wide_ && !is_rounded_.at(schedule.is_swapped ? 0 : 1);
  const int64_t tiles = needs.streamed * schedule.stages + held + (rounds_columns ? shape.columns * halves : 0);
  needs.shared_bytes =
      tiles * buffered * element_bytes_ + (loops ? std::min<int64_t>(shape.rows * shape.columns * 4, 16384) : 0);

  const int64_t accumulator = shape.rows * shape.columns / threads;
  const bool carries_tile = std::any_of(schedule.tilings.begin(), schedule.tilings.end(), [](const Tiling& it) {
    return it.group.is_reduced && it.steps > 1 && it.block == 1;
  });
  const int64_t loaded = needs.streamed * buffered / threads;
  const int64_t passing =
      rounds_columns || is_gathered_ ? loaded * halves : (rounds_rows ? shape.rows * buffered / threads : 0);
  const int64_t whole_tiles = accumulator * (twins_ + (is_promoted_ ? 1 : 0) + (carries_tile ? 1 : 0));
  needs.least_registers = whole_tiles + passing + 56;
  const double extra_tiles = (pair_reductions_ > 0 ? 0.5 : 0) + (loops ? 0.8 : 0);
  needs.likely_registers = static_cast<double>(whole_tiles + 40) + static_cast<double>(accumulator) * extra_tiles +
                           0.6 * static_cast<double>(passing) +
                           (is_wide_ || schedule.is_unrolled ? 0 : 0.3 * static_cast<double>(loaded));
  return needs;
}

std::optional<double> ContractionCost::seconds(const Schedule& schedule, const DotShape& shape, bool may_spill) const {
  const Footprint needs = footprint(schedule, shape);
  if ((needs.least_registers > kMostRegisters && !may_spill) || needs.shared_bytes > chip_.shared_bytes_per_block) {
    return std::nullopt;
  }
  const int64_t registers = std::min(static_cast<int64_t>(needs.likely_registers), kMostRegisters) * 32 * shape.warps;
  const auto resident = static_cast<double>(std::clamp<int64_t>(
      std::min(chip_.shared_bytes_per_block / needs.shared_bytes, kRegistersPerCore / registers), 1, 6));
  const double core_cycles = chip_.cores * kCyclesPerSecond;
  const auto area = static_cast<double>(shape.rows * shape.columns);
  const double depth = depth_run(schedule);
  const auto tiles_each = static_cast<double>(schedule.tiles_in_a_program());

  const double rate = (is_wide_ ? chip_.tf32_flops : chip_.half_flops) / 2 * kMatrixShare / core_cycles;
  // A narrow dot waits for shared memory, which has to supply its rows however few columns there are.
  const double narrowness =
      std::max(1.0, 0.74 * static_cast<double>(64 + shape.columns) / static_cast<double>(shape.columns));
  const double multiplying = terms_ * twins_ * area * depth / rate * narrowness;
  // Short runs of memory take more requests for the same bytes.
  const double shortness =
      1 + 170.0 / static_cast<double>(vector_ * (schedule.is_unrolled ? 64 : schedule.depth_block));
  const double loading = static_cast<double>(needs.streamed) * depth *
                         (is_gathered_ ? 1 / kGatheredElements : element_bytes_ * shortness / kCacheBytes);
  const bool prefetches = schedule.stages >= (schedule.is_unrolled && !sums_over_batch(schedule) ? 2 : 3);
  // The matrix unit takes its columns from shared memory alone, so rounding them is a round trip.
  const bool prefers_other_way =
      is_rounded_.at(schedule.is_swapped ? 1 : 0) && !is_rounded_.at(schedule.is_swapped ? 0 : 1);
  // Nor can it read float32 columns that lie across the sum, so those are transposed on the way.
  const bool transposes =
      is_wide_ && is_across_.at(schedule.is_swapped ? 0 : 1) && !is_across_.at(schedule.is_swapped ? 1 : 0);
  const double detour = transposes ? 2.3 : (prefers_other_way ? 1.5 : 1);
  const double looping = std::max(multiplying, loading) * (prefetches ? 1 : 1.16) * detour +
                         depth / static_cast<double>(schedule.depth_block) * kStepLatency / resident;

  const double storing = bytes_ / (static_cast<double>(schedule.programs()) * tiles_each) /
                         (chip_.memory_bytes_per_s * kMemoryShare / core_cycles);
  const double instructions =
      area * (instructions_ + kShuffleInstructions * shuffle_rounds(schedule)) + addressing_instructions(schedule);
  const double finishing = std::max(storing, instructions / kInstructions);

  const double latency = schedule.is_unrolled && prefetches ? kPrefetchedTileLatency : kTileLatency;
  // What a program keeps on chip it loads once. A convolution's weights, as they lie, come an element at a time.
  const double keeping = is_gathered_ ? static_cast<double>(needs.held) * depth * kKeptElementCycles / tiles_each : 0;
  const double cycles = keeping + std::max(looping, finishing) +
                        (std::min(looping, finishing) * kExposedShare + latency) / std::pow(resident, kHiding);
  const double spilling = 1 + std::max(needs.likely_registers - 230, 0.0) / 400;
  const double rounds = std::ceil(static_cast<double>(schedule.programs()) / chip_.cores) * tiles_each;
  // The largest tiles lose unless later rounds hide their start and end, and take ptxas four times as long.
  const double exposure = area >= 128 * 256 && rounds <= 2 ? 1.15 : 1;
  const bool gains_by_swap = schedule.is_swapped && has_pixels_ && !schedule.is_unrolled && area <= 128 * 128;
  const bool spills_epilogue =
      shape.warps == 4 && area >= 128 * 128 && (instructions_ >= kLongEpilogue || pair_reductions_ > 0);
  return (gains_by_swap ? kSwappedConvolution : 1) * (spills_epilogue ? kSpillingEpilogue : 1) * exposure * rounds *
         cycles * spilling / kCyclesPerSecond;
}

}  // namespace kw
