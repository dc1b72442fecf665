#include "compiler/tile/schedule.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "base/text.h"

namespace kw {

int64_t Schedule::programs() const {
  int64_t count = 1;
  for (const Tiling& tiling : tilings) count *= tiling.parts();
  return count;
}

int64_t Schedule::tiles_in_a_program() const {
  int64_t count = 1;
  for (const Tiling& tiling : tilings) count *= tiling.steps;
  return count;
}

std::string to_string(const Schedule& schedule) {
  const auto each = [&](int64_t Tiling::*field) {
    return join(schedule.tilings, "x", [&](const Tiling& tiling) { return std::to_string(tiling.*field); });
  };
  std::string text = "tile=" + each(&Tiling::block);
  if (std::any_of(schedule.tilings.begin(), schedule.tilings.end(), [](const Tiling& it) { return it.steps > 1; })) {
    text += " steps=" + each(&Tiling::steps);
  }
  if (schedule.depth_block > 0) text += fmt::format(" k={}", schedule.depth_block);
  text += fmt::format(" warps={}", schedule.warps);
  if (schedule.stages > 1) text += fmt::format(" stages={}", schedule.stages);
  if (schedule.key_parts > 1) text += fmt::format(" parts={}", schedule.key_parts);
  if (schedule.skips_keys) text += " skipping";
  if (schedule.in_thirds) text += " thirds";
  return text + (schedule.is_unrolled ? " unrolled" : "") + (schedule.is_swapped ? " swapped" : "");
}

std::vector<Schedule> distinct(std::vector<Schedule> schedules) {
  std::set<std::string> seen;
  std::erase_if(schedules, [&](const Schedule& schedule) { return !seen.insert(to_string(schedule)).second; });
  return schedules;
}

Spread spread_of(const Tiling& tiling, const Space& space) {
  const Extent extent = space.points(tiling.group.axes);
  if (is_run_time(extent) && tiling.group.is_reduced && tiling.parts() == 1) return {tiles_in(extent, tiling.block), 1};
  return {tiling.steps, tiles_in(extent, tiling.block * tiling.steps)};
}

int64_t round_up_to_power_of_two(int64_t value) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(value)); }

int64_t block_for(int64_t extent, int64_t most, int64_t least) {
  int64_t block = std::min(round_up_to_power_of_two(extent), std::max<int64_t>(most, 1));
  while (block > least && ceil_div(extent, block) * block * 7 > extent * 8) block /= 2;
  return block;
}

}  // namespace kw
