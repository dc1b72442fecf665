#include "compiler/targets/cuda/sm90/axes.h"

#include <algorithm>
#include "compiler/ir/operations.h"

namespace kw::sm90 {

bool is_affine(const Index& index) {
  return std::ranges::none_of(index.terms(), [](const Index::Term& it) { return it.dividend != nullptr; });
}

Index offset_of(const Graph& graph, const Instance& load) { return flatten(load.at, graph[load.node].shape); }

Index start_of(const Index& offset) {
  return offset.substitute([](int, Extent) { return Index(); });
}

std::vector<int> axes_on(const Sides& sides, Side side, const Index& ordered_by) {
  std::vector<int> axes;
  for (size_t axis = 0; axis < sides.of_axis.size(); ++axis) {
    if (sides.of_axis[axis] == side) axes.push_back(static_cast<int>(axis));
  }
  std::ranges::stable_sort(axes, std::greater(), [&](int axis) { return generous(ordered_by.factor_of(axis)); });
  return axes;
}

Extent stride_along(const Space& space, const Index& offset, const std::vector<int>& axes, Extent if_none) {
  if (axes.empty()) return if_none;
  for (size_t i = 1; i < axes.size(); ++i) {
    if (offset.factor_of(axes[i - 1]) != offset.factor_of(axes[i]) * space.axes[axes[i]].extent) return 0;
  }
  const Extent stride = offset.factor_of(axes.back());
  return stride.factor() > 0 && is_bounded(stride) ? stride : 0;
}

bool stores_pairs(const Graph& graph, const Kernel& kernel, const std::vector<int>& axes) {
  const Space& space = kernel.space;
  return !axes.empty() && is_multiple(space.axes[axes.back()].extent, 2) &&
         flatten(space.root_at, graph[kernel.root].shape).factor_of(axes.back()) == 1;
}

double finishing_instructions(const Graph& graph, const Space& space) {
  constexpr double kReducing = 4;
  double instructions = 0;
  for (size_t id = computed<Contract>(graph, space)[0]; id < space.instances.size(); ++id) {
    const Node& node = graph[space.instances[id].node];
    if (!space.instances[id].is_computed()) continue;
    if (const Map* map = node.as<Map>()) instructions += info_of(map->op).instructions;
    if (node.is<Reduce>()) instructions += kReducing;
  }
  return instructions;
}

std::optional<std::vector<int>> reduced_axes(const Graph& graph, const Space& space) {
  std::vector<int> axes;
  for (const int id : computed<Reduce>(graph, space)) {
    if (space[id].operands.size() > 1) return std::nullopt;  // a joint sum
    if (space[id].own_axes.empty() || (!axes.empty() && space[id].own_axes != axes)) return std::nullopt;
    axes = space[id].own_axes;
  }
  return axes;
}

bool may_reduce_in_parts(const Graph& graph, const Space& space) {
  return computed<Reduce>(graph, space) == std::vector{space.root};
}

}  // namespace kw::sm90
