#include "compiler/anchors/stream/stream_schedules.h"

#include <algorithm>

#include "compiler/anchors/stream/depthwise.h"
#include "compiler/space/workload.h"

namespace kw {

namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kSmallestTile = 256;
constexpr int64_t kLargestWindow = 512;
/// A reduction along this many neighbours in memory is read by neighbouring threads, and not in a loop by each.
constexpr int64_t kShortestRun = 12;
constexpr int64_t kLargestUnsplit = int64_t{1} << 21;
constexpr double kLaunchSeconds = 2e-6;
constexpr double kMemoryShare = 0.85;

enum class Windows {
  InTile,     ///< reduced like any other axis
  Looped,     ///< one position at a time
  InnerTiled  ///< the innermost in the tile, the others looped
};

/// What a schedule is made from.
struct Recipe {
  int64_t tile = 1024;  ///< elements
  int per_thread = 8;
  int64_t width = 0;  ///< the most positions of the innermost group, if others need a share of the tile
  Windows windows = Windows::InTile;
  bool holds_rows = true;
  bool flat = false;
  int stages = 1;    ///< tiles of a loop that are on their way at once
  int per_core = 0;  ///< programs of a split reduction, if they are to make one wave
};

Recipe one_wave(Recipe recipe, int stages, int per_core) {
  recipe.stages = stages;
  recipe.per_core = per_core;
  return recipe;
}

int64_t held_elements(const std::vector<Group>& groups) {
  int64_t count = 1;
  for (const Group& group : groups) count *= group.is_reused ? round_up_to_power_of_two(group.extent) : 1;
  return count;
}

bool is_inner_window(const Group& group) {
  return group.is_reduced && !group.is_reused && !group.may_split && !group.is_stored_innermost &&
         group.extent <= kWarp;
}

/// As when statistics follow a pool or a depthwise convolution that has its channels last.
bool has_inner_windows(const std::vector<Group>& groups) {
  return std::any_of(groups.begin(), groups.end(), is_inner_window) &&
         std::any_of(groups.begin(), groups.end(), [](const Group& it) { return it.may_split; }) &&
         groups.back().is_stored_innermost && !groups.back().may_split && !is_inner_window(groups.back());
}

/// What a kernel's groups do not show of it.
struct Work {
  bool scans = false;
  bool has_moments = false;  ///< whose loop carries three tiles
  bool loads_halves = false;
  bool has_run_time_rows = false;  ///< a row that is passed over twice, and that no tile can be sure to hold
  /// As in distances between points: each element loaded goes into many results, so tiles should be large and square.
  bool is_all_pairs = false;
  /// Rows of its largest load start anywhere in a vector. Triton stages a tile of them so that a warp's accesses all go
  /// to one bank of shared memory, which takes seven times as long.
  bool has_ragged_rows = false;
};

/// Spreads a reduction that only the root needs over more programs, until there are enough to fill the chip.
void split(Schedule& schedule, bool has_long_steps, const Chip& chip) {
  int64_t steps = 1;
  for (const Tiling& tiling : schedule.tilings) steps *= tiling.group.may_split ? tiling.steps : 1;
  has_long_steps |= schedule.programs() < chip.cores / 2 && schedule.tiles_in_a_program() >= 4 * steps;
  if (steps <= (has_long_steps ? 1 : (schedule.programs() < int64_t{6} * chip.cores ? 8 : 64))) return;
  int64_t wanted =
      std::max(std::min(ceil_div(int64_t{8} * chip.cores, schedule.programs()), has_long_steps ? steps : steps / 2),
               std::min(ceil_div(int64_t{256} * chip.cores, schedule.programs()), steps / 16));
  for (Tiling& tiling : schedule.tilings) {
    if (!tiling.group.may_split) continue;
    tiling.steps = ceil_div(tiling.steps, std::min(wanted, tiling.steps));
    wanted = ceil_div(wanted, tiling.parts());
  }
}

/// The same, over no more programs than run at once: each is long, and ends with a sum across its warps.
void split_in_one_wave(Schedule& schedule, int64_t resident) {
  constexpr int64_t kFewestSteps = 4;
  int64_t steps = 1;
  for (const Tiling& tiling : schedule.tilings) steps *= tiling.group.may_split ? tiling.steps : 1;
  int64_t wanted = steps <= 2 * kFewestSteps ? 1 : std::min(resident / schedule.programs(), steps / kFewestSteps);
  for (Tiling& tiling : schedule.tilings) {
    if (!tiling.group.may_split) continue;
    tiling.steps = ceil_div(tiling.steps, std::clamp<int64_t>(wanted, 1, tiling.steps));
    wanted /= tiling.parts();
  }
}

Schedule cook(const std::vector<Group>& groups, const Recipe& recipe, const Chip& chip) {
  Schedule schedule;
  int64_t total = 1;
  int64_t row = 1;
  for (const Group& group : groups) {
    schedule.tilings.push_back({group});
    total *= group.extent;
    row *= group.is_reduced ? group.extent : 1;
  }
  int64_t room = std::min(recipe.tile, round_up_to_power_of_two(std::max({kSmallestTile, row, total / chip.cores})));
  const bool holds = recipe.holds_rows && held_elements(groups) <= kLargestHeldRow;
  const bool loops_windows = has_inner_windows(groups);
  std::vector<Tiling*> open;
  bool has_window = false;
  for (auto it = schedule.tilings.rbegin(); it != schedule.tilings.rend(); ++it) {
    const bool is_window = it->group.is_reduced && !it->group.is_reused && recipe.windows != Windows::InTile;
    if ((it->group.is_reused && holds) || (is_window && recipe.windows == Windows::InnerTiled && !has_window)) {
      it->block = round_up_to_power_of_two(it->group.extent);
      room /= it->block;
      has_window = has_window || is_window;
    } else if (!is_window && !(loops_windows && is_inner_window(it->group))) {
      open.push_back(&*it);
    }
  }
  // After the innermost group, those that some tensor is contiguous along come first, then the reduced ones.
  const auto rank = [](const Tiling* it) { return it->group.is_stored_innermost ? 0 : (it->group.is_reduced ? 1 : 2); };
  if (!open.empty()) {
    const bool leads = open[0] == &schedule.tilings.back() || recipe.windows != Windows::InTile;
    std::stable_sort(open.begin() + (leads ? 1 : 0), open.end(), [&](auto* a, auto* b) { return rank(a) < rank(b); });
  }
  for (size_t i = 0; i < open.size(); ++i) {
    int64_t most = room;
    if (i == 0 && recipe.width > 0) {
      int64_t others = 1;
      for (size_t j = 1; j < open.size(); ++j) others *= round_up_to_power_of_two(open[j]->group.extent);
      most = std::min(room, std::max(recipe.width, room / others));
    }
    // Whole sectors of memory, even where held rows already fill the tile.
    if (open[i]->group.is_stored_innermost) most = std::max<int64_t>(most, room < 8 && holds ? 8 : 1);
    open[i]->block = block_for(open[i]->group.extent, most, kWarp);
    room /= open[i]->block;
    // More long rows would only crowd the registers, and the cache that their second pass reads.
    if (i == 0 && open[i]->group.is_reused && open[i]->group.extent > kLargestHeldRow) room = 1;
  }
  int64_t elements = 1;
  for (Tiling& tiling : schedule.tilings) {
    elements *= tiling.block;
    if (tiling.group.is_reduced) tiling.steps = ceil_div(tiling.group.extent, tiling.block);
  }
  schedule.warps = static_cast<int>(std::clamp<int64_t>(elements / (kWarp * recipe.per_thread), 1, 32));
  if (recipe.per_core == 0) {
    split(schedule, loops_windows, chip);
  } else {
    split_in_one_wave(schedule, int64_t{recipe.per_core} * chip.cores);
    schedule.stages = schedule.tiles_in_a_program() > 2 ? recipe.stages : 1;
  }
  return schedule;
}

std::vector<Recipe> recipes_for(const std::vector<Group>& groups, const Work& work, const Chip& chip) {
  int64_t window = 1;
  int64_t parallel = 1;
  int contiguous = 0;
  for (const Group& group : groups) {
    (group.is_reduced && !group.is_reused ? window : parallel) *= group.extent;
    contiguous += group.is_stored_innermost && !(group.is_reduced && group.extent <= 16) ? 1 : 0;
  }
  const int64_t held = held_elements(groups);
  const bool ends_reduced = !groups.empty() && groups.back().is_reduced;
  const bool is_slid = window > 1 && window <= kLargestWindow && parallel >= int64_t{256} * chip.cores &&
                       !(ends_reduced && !groups.back().is_reused && groups.back().extent >= kShortestRun) &&
                       contiguous < 2;
  const Windows loop = Windows::Looped;
  if (has_inner_windows(groups) && held == 1)
    return {{1024, 8, 32}, {2048, 16, 64}, {2048, 16, 32}, {1024, 8, 64}, {512, 4, 32}};
  if (work.is_all_pairs && window > 1 && held == 1 && parallel >= int64_t{4096} * chip.cores)
    return {{8192, 64, 64, loop}, {4096, 32, 64, loop}, {4096, 32, 32, loop}, {1024, 8, 32, loop}};
  if (is_slid && held <= kLargestWindow) {
    const Recipe tiled{2048, 16, 0, Windows::InnerTiled};
    std::vector<Recipe> recipes{{256, 2, 64, loop},
                                {512, 4, 0, loop},
                                tiled,
                                {1024, 8, 0, loop},
                                {512, 4, 128, loop},
                                {256, 2, 0, loop},
                                {1024, 8, 0, Windows::InnerTiled},
                                {512, 4, 0, loop, true, true}};
    // A few programs would each wait for memory at every step of a long column.
    const bool is_column = std::ranges::count_if(groups, &Group::is_reduced) == 1 && window >= 64;
    const bool skips_halves = held > 1 && work.loads_halves && ends_reduced;
    if ((is_column && parallel < int64_t{1024} * chip.cores) || skips_halves) recipes.insert(recipes.begin(), tiled);
    return recipes;
  }
  if (held > 1) {
    const bool is_outer = !groups.back().is_reduced && groups.back().is_stored_innermost;
    const int64_t width = is_outer ? kWarp : 0;
    const int64_t smallest_tile = held * std::max<int64_t>(width, 1);
    const auto looped = [&](int64_t tile, int per_thread) {
      return Recipe{tile, per_thread, width, Windows::InTile, false};
    };
    if (work.scans && held > kLargestHeldRow) return {looped(2048, 8), looped(4096, 16), looped(8192, 16)};
    if (is_outer && smallest_tile > kLargestHeldRow / 2)
      return {looped(16384, 16), looped(8192, 16), looped(4096, 16), {16384, 16}};
    const bool has_many_axes = std::ranges::count_if(groups, &Group::is_reused) > 1;
    const bool would_spill = smallest_tile > kLargestHeldRow
                                 ? has_many_axes || work.has_moments
                                 : smallest_tile > kLargestHeldRow / 2 && (has_many_axes || work.has_run_time_rows);
    if (would_spill) return {looped(8192, 16), looped(16384, 16), looped(2048, 8), {32768, 32}, looped(4096, 8)};
    if (smallest_tile > 4 * kLargestHeldRow)
      return {looped(16384, 16), looped(8192, 16), looped(32768, 32), looped(4096, 8)};
    if (smallest_tile > kLargestHeldRow) return {looped(32768, 32), looped(16384, 16), looped(8192, 16)};
    std::vector<Recipe> recipes{{2048, 8}, {4096, 16}, {1024, 8}, {4096, 32}, {16384, 32}};
    // Fewer warps have less to exchange for a fold along each of several axes.
    if (has_many_axes && smallest_tile >= 4096) std::swap(recipes[0], recipes[1]);
    // Rows that are summed too, as in a norm's backward pass. With one in a tile, that needs nothing of other warps.
    if (window > kLargestWindow && !is_outer && smallest_tile >= 256 && smallest_tile <= 4096) {
      const auto rows = [&](int per_thread, int stages) {
        return one_wave({smallest_tile, per_thread}, stages, static_cast<int>(4096 / smallest_tile));
      };
      recipes.insert(recipes.begin(), {rows(8, 3), rows(4, 3), rows(8, 4), rows(8, 1)});
    }
    if (is_outer) recipes = {{smallest_tile, 16}, {smallest_tile * 4, 32}, {smallest_tile * 2, 16}, {2048, 8}};
    std::erase_if(recipes, [](const Recipe& recipe) { return recipe.tile > kLargestHeldRow; });
    if (window > 1 && window <= kWarp) {
      // A looped window takes every other element of a row, which for half types wastes most of each load.
      recipes.insert(recipes.begin() + (work.loads_halves && ends_reduced ? 1 : 0),
                     {{2048, 8, 0, Windows::Looped, true, true}, {2048, 16, 0, Windows::Looped}});
    }
    // A scan passes over its row only once, so it has no reason to hold a long one.
    if (smallest_tile > 4096)
      recipes.insert(work.scans ? recipes.begin() : recipes.end(), {looped(2048, 8), looped(8192, 16)});
    return recipes;
  }
  if (contiguous > 1)
    return {{4096, 16, 128}, {2048, 16, 32}, {2048, 8, 64}, {4096, 16, 64}, {2048, 8, 128}, {1024, 8, 32}};
  if (window == 1) {
    std::vector<Recipe> recipes{
        {1024, 8}, {512, 4}, {2048, 8, 512}, {1024, 8, 0, Windows::InTile, true, true}, {4096, 16, 256}};
    // Rows of halves that start anywhere in a vector are loaded an element at a time, unless they are joined.
    if (work.loads_halves && groups.size() > 1 && groups.back().extent % kNarrowestLoad != 0 &&
        parallel >= kLargestUnsplit)
      std::swap(recipes[0], recipes[3]);
    return recipes;
  }
  if (ends_reduced && work.has_moments && groups.back().extent > 4096 && groups.back().extent % 16 != 0)
    return {{4096, 16, 1024}, {2048, 8}, {4096, 16}, {1024, 8}, {8192, 16}};
  if (ends_reduced && work.has_moments && std::ranges::count_if(groups, &Group::is_reduced) > 1)
    return {{2048, 8}, {4096, 16}, {1024, 8}, {4096, 16, 1024}, {8192, 16}};
  if (ends_reduced) return {{4096, 16}, {2048, 8}, {1024, 8}, {4096, 16, 1024}, {8192, 16}};
  std::vector<Recipe> recipes{{2048, 4, 128}, {4096, 4, 256}, {1024, 4, 64},
                              {2048, 8, 128}, {512, 4, 64},   {2048, 16, 32}};
  // The sum across warps takes two cycles for each of them and each column, which many short programs would not hide.
  if (window > 2048 && work.has_ragged_rows) {
    recipes.insert(recipes.begin(), {one_wave({2048, 16, 64}, 1, 6), one_wave({4096, 16, 256}, 1, 4)});
  } else if (window > 2048) {
    recipes.insert(recipes.begin(), {one_wave({2048, 16, 64}, 3, 4), one_wave({1024, 8, 64}, 3, 8),
                                     one_wave({2048, 16, 64}, 1, 6), one_wave({4096, 32, 64}, 1, 4)});
  }
  // Narrow tiles take a small tensor's columns whole, which saves the launch that merges their parts.
  // Columns that cannot be split have no other way to fill the chip.
  const bool is_small = window <= 2048 && parallel >= 128 && window * parallel <= kLargestUnsplit;
  const bool is_whole = parallel < int64_t{128} * chip.cores &&
                        std::none_of(groups.begin(), groups.end(), [](const Group& it) { return it.may_split; });
  if (window >= 256 && (is_small || is_whole)) {
    const int64_t width = round_up_to_power_of_two(std::max<int64_t>(parallel / (2 * chip.cores), 8));
    recipes.insert(recipes.begin(), {{4096, 8, width}, {4096, 16, width}, {8192, 16, 2 * width}});
  }
  return recipes;
}

/// For a thin matmul as a sum of products: whole rows of weights, which are all on their way before the first is
/// needed.
std::optional<Recipe> thin_recipe(const Graph& graph, const Space& space, const std::vector<Group>& groups) {
  constexpr int64_t kLargestOneWave = int64_t{1} << 23;
  const std::vector<int> reductions = computed<Reduce>(graph, space);
  const auto products = std::ranges::count_if(
      reductions, [&](int id) { return graph[space[id].node].as<Reduce>()->thin == ThinPart::Products; });
  if (products == 0 || !groups.back().is_reduced) return std::nullopt;
  if (products > 1) return Recipe{4096, 32};
  // More rows share the work of a norm.
  if (reductions.size() > 1)
    return typical(space.points(space.tiled_axes())) <= kLargestOneWave ? Recipe{16384, 128} : Recipe{8192, 64};
  return Recipe{std::clamp<int64_t>(round_up_to_power_of_two(groups.back().extent), 4096, 16384), 32};
}

/// For a depthwise convolution with its channels last. With two results in a thread, as a pool takes, a tap costs four
/// times the instructions.
std::vector<Recipe> depthwise_recipes(const Graph& graph, const Space& space, const std::vector<Group>& groups,
                                      const Work& work, const Chip& chip) {
  for (const int sum : has_inner_windows(groups) ? std::vector<int>{} : computed<Reduce>(graph, space)) {
    if (depthwise_channels(graph, space, sum) != groups.back().axes.back()) continue;
    const int64_t results = typical(space.points(space[sum].uses));
    const Recipe narrow{1024, 8, 64, Windows::Looped};
    if (work.loads_halves && results >= int64_t{4096} * chip.cores) return {{2048, 16, 64, Windows::Looped}, narrow};
    if (results >= int64_t{1024} * chip.cores) return {narrow};
  }
  return {};
}

/// For windows that move along an image's rows by one element, as a depthwise convolution's do with channels first.
std::optional<Recipe> row_window_recipe(const Graph& graph, const Space& space, const std::vector<Group>& groups,
                                        const Chip& chip) {
  constexpr int64_t kLongRow = 128;
  const std::vector<int> reductions = computed<Reduce>(graph, space);
  const std::optional<Index> image = reductions.size() == 1 ? row_windows(graph, space, reductions[0]) : std::nullopt;
  if (!image || groups.back().is_reduced || image->factor_of(groups.back().axes.back()) != 1) return std::nullopt;
  if (typical(space.points(space[reductions[0]].uses)) < int64_t{4096} * chip.cores) return std::nullopt;
  const int64_t row = groups.back().extent;
  if (typical(space.points(space[reductions[0]].own_axes)) < 32)
    return row < kLongRow ? std::optional(Recipe{512, 4, 0, Windows::Looped, true, true}) : std::nullopt;
  return row >= 64 && row % 16 == 0 ? Recipe{2048, 16, 0, Windows::InnerTiled} : Recipe{1024, 8, 0, Windows::Looped};
}

Work work_of(const Graph& graph, const Space& space) {
  const auto takes_moments = [&](int id) { return graph[space[id].node].as<Reduce>()->reducer == Reducer::Moments; };
  const auto loads_halves = [&](const Instance& it) { return it.is_load && byte_size(graph[it.node].dtype) == 2; };
  const auto is_run_time_row = [](const Axis& it) { return is_reused(it) && is_run_time(it.extent); };
  return {.scans = !computed<Scan>(graph, space).empty(),
          .has_moments = std::ranges::any_of(computed<Reduce>(graph, space), takes_moments),
          .loads_halves = std::ranges::any_of(space.instances, loads_halves),
          .has_run_time_rows = std::ranges::any_of(space.axes, is_run_time_row)};
}

}  // namespace

std::vector<Schedule> stream_schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  double bytes = 0;
  double loaded = 0;
  Work work = work_of(graph, space);
  for (const Traffic& access : traffic_of(graph, kernel, space)) {
    const auto is_ragged = [](const Index::Term& it) { return it.factor != 1 && !is_multiple(it.factor, 4); };
    if (!access.is_store && loaded == 0) work.has_ragged_rows = std::ranges::any_of(access.offset.terms(), is_ragged);
    bytes += access.bytes;
    loaded += access.is_store ? 0 : access.bytes;
  }
  work.is_all_pairs = loaded * 32 < bytes;
  const auto points = static_cast<double>(typical(space.points(space.tiled_axes())));
  const double operations = points * 8;
  const double seconds = std::max(bytes / (chip.memory_bytes_per_s * kMemoryShare), operations / chip.float32_flops);
  const std::vector<Group> groups = groups_of(graph, kernel, space, false);
  std::vector<Schedule> schedules;
  std::vector<Recipe> recipes = recipes_for(groups, work, chip);
  const std::vector<Recipe> depthwise = depthwise_recipes(graph, space, groups, work, chip);
  recipes.insert(recipes.begin(), depthwise.begin(), depthwise.end());
  if (const std::optional<Recipe> rows = row_window_recipe(graph, space, groups, chip))
    recipes.insert(recipes.begin(), *rows);
  if (const std::optional<Recipe> thin = thin_recipe(graph, space, groups))
    recipes = {*thin, {8192, 64}, {8192, 32}, {16384, 64}, {4096, 32}, {4096, 16}};
  for (const Recipe& recipe : recipes) {
    schedules.push_back(cook(recipe.flat ? groups_of(graph, kernel, space, true) : groups, recipe, chip));
    // Tiles that are on their way wait in shared memory.
    int64_t tile = 1;
    for (const Tiling& tiling : schedules.back().tilings) tile *= tiling.block;
    const double waiting = loaded / points * static_cast<double>(tile * recipe.per_core * (recipe.stages - 1));
    if (waiting > 0.8 * static_cast<double>(chip.shared_bytes_per_block)) schedules.back().stages = 1;
    schedules.back().estimated_seconds = kLaunchSeconds + seconds;
  }
  return schedules;
}

}  // namespace kw
