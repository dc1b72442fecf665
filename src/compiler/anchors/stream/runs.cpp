#include "compiler/anchors/stream/runs.h"

#include <algorithm>
#include <bit>

#include "compiler/anchors/contraction/bit_fields.h"
#include "compiler/anchors/contraction/quantised.h"

namespace kw {

namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kMostThreads = 1024;
/// The runs that one thread takes, of all the kernel's matmuls and for all rows of their input.
constexpr int64_t kMostRuns = 32;
constexpr int64_t kMostWordsInProgram = 8192;
constexpr int64_t kMostRows = 16;
constexpr int64_t kWarpsForACore = 5;

bool contains(const std::vector<int>& axes, int axis) { return std::ranges::count(axes, axis) > 0; }

Tiling whole(const Space& space, std::vector<int> axes) {
  const int64_t extent = typical(space.points(axes));
  return {{.axes = std::move(axes), .extent = extent, .is_reduced = true}, round_up_to_power_of_two(extent)};
}

}  // namespace

std::optional<RunAxes> find_runs(const Graph& graph, const Space& space) {
  RunAxes runs;
  for (const int product : computed<Reduce>(graph, space)) {
    if (!is_thin_sum(graph[space[product].node])) continue;
    if (!runs.across.empty() && runs.across != space[product].own_axes) return std::nullopt;
    runs.across = space[product].own_axes;
    for (const int id : closure(space, product)) {
      const Instance& inner = space[id];
      if (inner.own_axes.empty() || runs.across.empty() || !inner.depends_on(runs.across[0])) continue;
      if (!runs.within.empty() && runs.within != inner.own_axes) return std::nullopt;
      runs.within = inner.own_axes;
    }
  }
  const bool has_words = runs.within.size() == 2 && is_at_most(space.axes[runs.within[0]].extent, kMostRunWords) &&
                         is_at_most(space.axes[runs.within[1]].extent, 16);
  return has_words ? std::optional(runs) : std::nullopt;
}

std::vector<Schedule> run_schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  const std::optional<RunAxes> runs = find_runs(graph, space);
  if (!runs) return {};
  Schedule schedule;
  for (const Group& group : groups_of(graph, kernel, space, false)) {
    if (!group.is_reduced) schedule.tilings.push_back({group});
    if (group.is_reduced && !contains(runs->across, group.axes[0]) && !contains(runs->within, group.axes[0])) return {};
  }
  if (schedule.tilings.empty()) return {};
  // The weights' rows are the last group. Any other that is short is the rows of the input.
  const size_t rows = schedule.tilings.size() - 1;
  int64_t uses =
      std::ranges::count_if(computed<Reduce>(graph, space), [&](int id) { return is_thin_sum(graph[space[id].node]); });
  for (size_t i = 0; i < rows; ++i) {
    Tiling& tiling = schedule.tilings[i];
    tiling.block = tiling.group.extent < 4 && uses <= 2 ? round_up_to_power_of_two(tiling.group.extent) : 1;
    uses *= tiling.block;
  }
  // Triton gives threads to the first axes of a tile that are not contiguous. With these in this order, it lays out the
  // input and the weights alike.
  const Tiling across = whole(space, runs->across);
  if (across.block > kMostThreads) return {};
  schedule.warps = static_cast<int>(std::max<int64_t>(across.block / kWarp, 1));
  schedule.tilings.insert(schedule.tilings.end(),
                          {whole(space, {runs->within[0]}), across, whole(space, {runs->within[1]})});
  double bytes = 0;
  for (const Traffic& access : traffic_of(graph, kernel, space)) bytes += access.bytes;
  schedule.estimated_seconds = 2e-6 + 2 * bytes / chip.memory_bytes_per_s;

  int64_t& block = schedule.tilings[rows].block;
  const int64_t words = fixed(space.axes[runs->within[0]].extent);
  const int64_t most = std::min(kMostRuns, kMostWordsInProgram / words / across.block) / uses;
  block = std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(most)), 1, kMostRows);
  while (block > 1 && schedule.programs() * schedule.warps * words < kWarpsForACore * kMostRunWords * chip.cores)
    block /= 2;
  std::vector<Schedule> schedules;
  for (const int64_t each : {int64_t{block}, block / 2, block * 2}) {
    block = std::max<int64_t>(each, 1);
    schedules.push_back(schedule);
  }
  return schedules;
}

}  // namespace kw
