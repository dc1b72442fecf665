#include "compiler/targets/pallas/mosaic/limits.h"

#include <algorithm>
#include <map>

#include "compiler/lower/lower.h"
#include "compiler/space/sides.h"
#include "compiler/targets/pallas/mosaic/placing.h"
#include "compiler/targets/pallas/sources.h"
#include "compiler/tiler/launches.h"

namespace kw::mosaic {

namespace {

constexpr int64_t kThreads = 128;
constexpr int64_t kLargestTile = 64 * kThreads;
constexpr int64_t kLongestHeldRow = 128 * kThreads;
/// The registers of a thread that sums may take, beside windows and beside operands that it stages.
constexpr int64_t kMostSums = 192;
constexpr int64_t kMostStagedSums = 128;

bool is_missing(const Node& node, const Chip& chip) {
  static const std::set<Op> missing{Op::Pow, Op::Tan, Op::Asin, Op::Acos, Op::Atan, Op::Sinh, Op::Cosh};
  if (const Map* map = node.as<Map>())
    return missing.contains(map->op) || (map->op == Op::Fmod && is_float(node.dtype));
  return node.is<Scan>() || (node.is<Contract>() && !has_wgmma(chip.capability));
}

/// Halves the longest block until the tile fits. A row that is passed over twice is cut last.
void shrink(Schedule& schedule) {
  const auto is_held = [](const Tiling& it) { return it.group.is_reused && it.steps == 1; };
  while (true) {
    int64_t elements = 1;
    for (const Tiling& tiling : schedule.tilings) elements *= tiling.block;
    if (elements <= kLargestTile) return;
    Tiling& longest = *std::ranges::max_element(schedule.tilings, {}, [&](const Tiling& it) {
      return std::pair{it.block > 1 && !is_held(it), it.block};
    });
    if (is_held(longest) && elements <= kLongestHeldRow) return;
    longest.block /= 2;
    if (longest.group.is_reduced)
      longest.steps = std::min(2 * longest.steps, ceil_div(longest.group.extent, longest.block));
  }
}

bool stages(const Placed& placed) {
  return std::ranges::count(placed.layouts, Layout::Kind::Staged, &Layout::kind) > 0;
}

/// The lower the better.
int64_t drawback_of(const Placed& placed) {
  int64_t sums = 0;
  bool has_partial_sums = false;
  const Sources sources(placed.program);
  for (const tile::Statement* statement : sources.statements) {
    has_partial_sums = has_partial_sums || statement->as<tile::RoundedAdd>() != nullptr;
    const auto* loop = statement->as<tile::Loop>();
    if (loop != nullptr) sums = std::max(sums, std::ssize(loop->carried));
  }
  const auto layout = std::ranges::find(placed.layouts, Layout::Kind::Sums, &Layout::kind);
  const int64_t registers =
      (std::max<int64_t>(sums, 1) + (has_partial_sums ? 1 : 0)) * element_count(layout->shape) / kThreads;
  if (registers > (stages(placed) ? kMostStagedSums : kMostSums)) return registers;
  return stages(placed) ? 1 : 0;
}

}  // namespace

std::set<int> declined(const SourceGraph& source, const Chip& chip) {
  const Graph graph = lower(source);
  const bool has_64_bits = source.jax && source.jax->has_64_bits;
  const auto is_unheld = [&](NodeId id) {
    const DType dtype = graph[id].dtype;
    return (byte_size(dtype) == 1 && dtype != DType::Bool) || (has_64_bits && byte_size(dtype) == 8);
  };
  std::set<int> found;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.source >= 0 && (is_missing(node, chip) || is_unheld(id) || std::ranges::any_of(node.operands, is_unheld)))
      found.insert(node.source);
  }
  return found;
}

std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel) {
  const std::optional<Sides> sides = find_sides(graph, kernel.space);
  if (!sides) return std::nullopt;
  const std::vector<int> axes = kernel.space.tiled_axes();
  for (const int axis : axes) {
    const auto is_beside = [&](int other) { return other != axis && sides->of_axis[other] == sides->of_axis[axis]; };
    if (!kernel.space.axes[axis].reducers.empty() && std::ranges::any_of(axes, is_beside))
      return "Mosaic reduces only whole rows or columns of a product's tile";
  }
  return std::nullopt;
}

std::vector<Schedule> for_warpgroups(std::vector<Schedule> schedules) {
  for (Schedule& schedule : schedules) {
    if (schedule.depth_block > 0) continue;
    shrink(schedule);
    schedule.warps = 4;
  }
  return distinct(std::move(schedules));
}

std::vector<Implementation> best_products(const std::vector<Implementation>& all) {
  std::map<int64_t, std::vector<Implementation>> by_drawback;
  for (Implementation product : all) {
    const Placed placed = place(product.launches(false).launches[0].program);
    if (stages(placed)) product.name += kStaged;
    by_drawback[drawback_of(placed)].push_back(std::move(product));
  }
  return by_drawback.begin()->second;
}

}  // namespace kw::mosaic
