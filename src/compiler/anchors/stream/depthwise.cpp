#include "compiler/anchors/stream/depthwise.h"

#include <algorithm>

#include "compiler/space/workload.h"

namespace kw {

std::optional<int> depthwise_channels(const Graph& graph, const Space& space, int sum) {
  const std::vector<int>& taps = space[sum].own_axes;
  const auto is_tap = [&](int axis) { return std::ranges::count(taps, axis) > 0; };
  std::optional<int> channels;
  std::vector<const Instance*> others;
  for (const Instance& load : space.instances) {
    if (!load.is_load || std::ranges::none_of(load.uses, is_tap)) continue;
    const Shape& shape = graph[load.node].shape;
    if (typical(space.points(load.uses)) < 2 * typical(element_count(shape))) {
      others.push_back(&load);
      continue;
    }
    const Index offset = flatten(load.at, shape);
    const auto innermost = std::ranges::find_if(load.uses, [&](int axis) { return offset.factor_of(axis) == 1; });
    if (std::ranges::any_of(taps, [&](int axis) { return offset.factor_of(axis) == 1; }) ||
        innermost == load.uses.end())
      return std::nullopt;
    channels = *innermost;
  }
  const auto is_weight = [&](const Instance* it) {
    return it->uses.size() == taps.size() + 1 && it->depends_on(channels.value_or(-1));
  };
  const bool has_vectors = channels && typical(space.axes[*channels].extent) % kNarrowestLoad == 0;
  return has_vectors && std::ranges::any_of(others, is_weight) ? channels : std::nullopt;
}

std::optional<Index> row_windows(const Graph& graph, const Space& space, int reduction) {
  constexpr int64_t kMostTaps = 512;
  constexpr int64_t kWidestDilation = 4;
  const std::vector<int>& taps = space[reduction].own_axes;
  if (typical(space.points(taps)) > kMostTaps) return std::nullopt;
  for (const int id : closure(space, reduction)) {
    const Instance& load = space[id];
    const Shape& shape = graph[load.node].shape;
    if (!load.is_load || typical(space.points(load.uses)) < 2 * typical(element_count(shape))) continue;
    const Index offset = flatten(load.at, shape);
    const auto is_along_row = [&](int axis) {
      return offset.factor_of(axis) != 0 && std::abs(typical(offset.factor_of(axis))) <= kWidestDilation;
    };
    if (std::ranges::any_of(taps, is_along_row)) return offset;
  }
  return std::nullopt;
}

}  // namespace kw
