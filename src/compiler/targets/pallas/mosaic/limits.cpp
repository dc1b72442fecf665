#include "compiler/targets/pallas/mosaic/limits.h"

#include <algorithm>
#include <map>

#include "compiler/lower/lower.h"
#include "compiler/space/sides.h"
#include "compiler/targets/pallas/mosaic/slicing.h"
#include "compiler/targets/pallas/mosaic/threads.h"
#include "compiler/tiler/launches.h"

namespace kw::mosaic {

namespace {

constexpr int64_t kThreads = 128;
constexpr int64_t kLargestTile = 64 * kThreads;
constexpr int64_t kLongestHeldRow = 128 * kThreads;
/// The registers of a thread that sums may take, beside windows and beside the offsets of other operands.
constexpr int64_t kMostSums = 192;
constexpr int64_t kMostStagedSums = 128;
constexpr double kCloseEstimates = 1.06;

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

/// A thread's registers that hold sums.
int64_t sums_of(const Placed& placed, const Sources& sources) {
  int64_t sums = 1;
  bool has_partial_sums = false;
  for (const tile::Statement* statement : sources.statements) {
    has_partial_sums = has_partial_sums || statement->as<tile::RoundedAdd>() != nullptr;
    const auto* loop = statement->as<tile::Loop>();
    if (loop != nullptr) sums = std::max(sums, std::ssize(loop->carried));
  }
  const auto layout = std::ranges::find(placed.layouts, Layout::Kind::Sums, &Layout::kind);
  return (sums + (has_partial_sums ? 1 : 0)) * element_count(layout->shape) / kThreads;
}

/// What a way to run a product costs in Mosaic and not in Triton, whose cost model has ranked it.
struct Drawbacks {
  int64_t decisive = 0;
  bool stores_columns = false;
  int64_t brief_sums = 0;  ///< with few steps, only other programs hide the wait for memory, and registers limit those
};

Drawbacks drawbacks_of(const Placed& placed) {
  const Sources sources(placed.program);
  const int64_t sums = sums_of(placed, sources);
  if (placed.has(Layout::Kind::Window)) return {sums > kMostSums ? sums : 0};
  Drawbacks found{sums > kMostStagedSums ? sums : (placed.has(Layout::Kind::Staged) ? 2 : 1)};
  for (const tile::Statement* statement : sources.statements) {
    found.stores_columns |= statement->as<tile::Store>() != nullptr &&
                            axes_in(access_shape(placed.program, *statement)).size() == 2 &&
                            starts_contiguous(sources, *statement, 0);
    const std::optional<Gathering> gathering = find_gathering(sources, *statement);
    if (gathering && gathering->buffers.stages < 3) found.brief_sums = sums;
  }
  return found;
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
  std::map<int64_t, std::vector<std::pair<Implementation, Drawbacks>>> classes;
  for (const Implementation& product : all) {
    const Drawbacks drawbacks = drawbacks_of(place(product.launches(false).launches[0].program));
    classes[drawbacks.decisive].emplace_back(product, drawbacks);
  }
  auto& best = classes.begin()->second;
  const double close = best[0].first.estimated_seconds * kCloseEstimates;
  const auto first = std::ranges::min_element(best, {}, [&](const auto& it) {
    return std::tuple{it.first.estimated_seconds > close, it.second.stores_columns, it.second.brief_sums};
  });
  std::rotate(best.begin(), first, first + 1);
  std::vector<Implementation> products;
  products.reserve(best.size());
  for (auto& [product, drawbacks] : best) products.push_back(std::move(product));
  return products;
}

}  // namespace kw::mosaic
