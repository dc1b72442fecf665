#include "compiler/space/sides.h"

#include <algorithm>

namespace kw {

std::optional<Sides> find_sides(const Graph& graph, const Space& space) {
  const std::vector<int> contractions = computed<Contract>(graph, space);
  if (contractions.empty()) return std::nullopt;
  Sides sides{contractions.back(), std::vector<Side>(space.axes.size(), Side::None)};
  const Instance& contraction = space[sides.instance];
  sides.depth = typical(space.points(contraction.own_axes));
  for (const int axis : space.tiled_axes()) {
    const bool lhs = space[contraction.operands[0]].depends_on(axis);
    const bool rhs = space[contraction.operands[1]].depends_on(axis);
    if (!lhs && !rhs) continue;
    sides.of_axis[axis] = lhs ? (rhs ? Side::Both : Side::Lhs) : Side::Rhs;
    sides.results *= space.axes[axis].extent;
    (lhs ? (rhs ? sides.batch : sides.rows) : sides.columns) *= typical(space.axes[axis].extent);
  }
  return sides;
}

Sides sides_alone(const Graph& graph, NodeId node) {
  const NodeId contraction = graph[node].is<Guarded>() ? graph[node].operands[1] : node;
  return find_sides(graph, find_space(graph, contraction, [](NodeId) { return true; })).value_or(Sides{});
}

bool has_twins(const Graph& graph, const Space& space) {
  const std::vector<int> found = computed<Contract>(graph, space);
  if (found.size() != 2 || !computed<Guarded>(graph, space).empty()) return false;
  const Instance& first = space[found[0]];
  const Instance& second = space[found[1]];
  const Contract& how = *graph[first.node].as<Contract>();
  const Contract& other = *graph[second.node].as<Contract>();
  if (how.summed != other.summed || how.anchor != other.anchor || how.anchor > Anchor::MatmulTemplate) return false;
  const auto as_first = [&](int axis, Extent extent) {
    const auto own = std::find(second.own_axes.begin(), second.own_axes.end(), axis);
    return Index::variable(own == second.own_axes.end() ? axis : first.own_axes[own - second.own_axes.begin()], extent);
  };
  for (const int side : {0, 1}) {
    const Instance& a = space[first.operands[side]];
    const Instance& b = space[second.operands[side]];
    if ((!a.is_load || !b.is_load) && (a.node != b.node || !graph[a.node].is<Gather>())) return false;
    const Index apart = flatten(a.at, graph[a.node].shape) - flatten(b.at, graph[b.node].shape).substitute(as_first);
    if (!a.bounds.empty() || !b.bounds.empty() || byte_size(graph[a.node].dtype) > 2 || !apart.is_constant() ||
        (side == 0 && (a.node != b.node || apart != 0))) {
      return false;
    }
  }
  return true;
}

Anchor template_anchor(const Graph& graph, const Space& space) {
  for (const int id : computed<Contract>(graph, space)) {
    const Anchor anchor = graph[space[id].node].as<Contract>()->anchor;
    if (anchor == Anchor::MatmulTemplate || anchor == Anchor::ConvolutionTemplate) return anchor;
  }
  return Anchor::Tiles;
}

bool is_windowed(const Access& access, size_t rank) {
  return std::any_of(access.coordinates.begin(), access.coordinates.end(), [&](const Index& coordinate) {
    const std::vector<int> variables = coordinate.variables();
    return !variables.empty() && variables.front() < static_cast<int>(rank) &&
           variables.back() >= static_cast<int>(rank);
  });
}

bool is_convolution(const Node& node, int channels) {
  const Contract* how = node.as<Contract>();
  if (how == nullptr || !how->rhs.uses(channels) || how->rhs.uses(0)) return false;
  // A transposed convolution's weights follow its places too, but its input does not follow its channels.
  if (channels != 1 && how->lhs.uses(channels) && how->rhs.uses(1)) return false;
  // In a batch of one, attention's heads look like groups of channels. But no place follows the weights alone.
  for (int axis = 2; channels == 1 && how->lhs.uses(1) && axis < std::ssize(node.shape); ++axis) {
    if (how->rhs.uses(axis) && !how->lhs.uses(axis)) return false;
  }
  for (int axis = 1; axis < std::ssize(node.shape); ++axis) {
    if (axis != channels && how->lhs.uses(axis)) return true;
  }
  return false;
}

bool is_reused(const Axis& axis) { return axis.reducers.size() + (axis.in_output ? 1 : 0) > 1; }

}  // namespace kw
