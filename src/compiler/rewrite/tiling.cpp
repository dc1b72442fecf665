#include "compiler/rewrite/tiling.h"

#include <algorithm>
#include <set>

namespace kw {

namespace {

Shape without_unit_axes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

/// `values`, one for each axis of `from`, moved to the axes of `to`, which differs only in axes of extent one.
Shape realign(const Shape& values, const Shape& from, const Shape& to) {
  Shape moved(to.size(), 1);
  size_t next = 0;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis] == 1) continue;
    while (from[next] == 1) ++next;
    moved[axis] = values[next++];
  }
  return moved;
}

bool is_reshape(const Node& view, const Node& operand) {
  const Access& access = view.as<View>()->access;
  return access.bounds.empty() && element_count(view.shape) == element_count(operand.shape) &&
         flatten(access.coordinates, operand.shape) == flatten(axes_of(view.shape), view.shape);
}

/// The tiles of `source`, if each of the view's coordinates is tile * length + offset, with the offset reduced.
std::optional<ReducedTiles> match_windows(const Node& reduction, const Node& view, NodeId source, const Node& operand) {
  const Access& access = view.as<View>()->access;
  if (!access.bounds.empty()) return std::nullopt;
  const auto is_reduced = [&](int axis) { return reduction.shape[axis] == 1; };
  const bool reshapes = is_reshape(view, operand);
  ReducedTiles tiling{source, Shape(operand.shape.size(), 1), Shape(operand.shape.size(), 1)};
  std::set<int> offsets;
  int last_tile = -1;
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    const Index& at = access.coordinates[axis];
    const std::vector<int> variables = at.variables();
    if (reshapes && std::all_of(variables.begin(), variables.end(), is_reduced)) {
      tiling.lengths[axis] = operand.shape[axis];
      continue;
    }
    Index tile;
    Index offset;
    for (const int variable : variables) {
      if (is_reduced(variable) ? !offsets.insert(variable).second : variable <= last_tile) return std::nullopt;
      (is_reduced(variable) ? offset : tile) = Index::variable(variable, view.shape[variable]);
      (is_reduced(variable) ? tiling.lengths : tiling.counts)[axis] = view.shape[variable];
      if (!is_reduced(variable)) last_tile = variable;
    }
    if (at != tile * tiling.lengths[axis] + offset) return std::nullopt;
  }
  const Extent count = element_count(tiling.counts);
  const bool uses_every_axis =
      count == element_count(reduction.shape) && count * element_count(tiling.lengths) == element_count(view.shape);
  return uses_every_axis ? std::optional(tiling) : std::nullopt;
}

}  // namespace

Value reduce_tiles(Reducer reducer, Value x, const ReducedTiles& tiling) {
  std::vector<int> tiled;
  bool has_windows = false;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (tiling.lengths[axis] == 1) continue;
    tiled.push_back(axis);
    has_windows = has_windows || tiling.counts[axis] != 1;
  }
  Shape shape = tiling.counts;
  Coordinates at = axes_of(shape);
  for (int& axis : tiled) {
    const Extent length = tiling.lengths[axis];
    const int reduced = has_windows ? static_cast<int>(shape.size()) : axis;
    shape.resize(std::max<size_t>(shape.size(), reduced + 1));
    shape[reduced] = length;
    at[axis] = at[axis] * length + Index::variable(reduced, length);
    axis = reduced;
  }
  const Value windows = x.viewed(shape, {at});
  if (gives_pair(reducer)) return windows.reduced(reducer, tiled);
  return tiled.empty() ? windows : windows.reduced(reducer, tiled).reshaped(tiling.counts);
}

Value first_of_tiles(Value x, const ReducedTiles& tiling) {
  Coordinates at = axes_of(tiling.counts);
  for (size_t axis = 0; axis < at.size(); ++axis) at[axis] = at[axis] * tiling.lengths[axis];
  return x.viewed(tiling.counts, {at});
}

Reductions::Reductions(const Graph& graph) : graph_(graph), users_(users_of(graph)) {
  for (const Node& node : graph.nodes) {
    std::vector<bool> axes;
    for (int axis = 0; axis < static_cast<int>(node.shape.size()); ++axis) {
      const auto operand_varies = [&](NodeId operand) { return varies(operand, axis); };
      if (node.is<Map>()) {
        axes.push_back(std::any_of(node.operands.begin(), node.operands.end(), operand_varies));
      } else if (const auto* view = node.as<View>()) {
        axes.push_back(view->access.uses(axis));
      } else {
        axes.push_back(!node.is<Fill>());
      }
    }
    varying_.push_back(std::move(axes));
  }
}

Graph Reductions::rewrite(const Graph& graph, const Rule& rule) {
  Reductions old(graph);
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId id) {
    old.builder_ = &builder;
    std::optional<Value> replacement;
    try {
      if (const std::optional<Value> better = rule(old, id)) replacement = better->reshaped(node.shape);
    } catch (const NeedsFixedSize&) {
      replacement.reset();
    }
    old.moved_.push_back(replacement ? replacement->id() : builder.add(node));
    return old.moved_.back();
  });
}

std::optional<Reducer> Reductions::reducer_of(NodeId id) const {
  const auto* reduce = graph_[id].as<Reduce>();
  return reduce != nullptr ? std::optional(reduce->reducer) : std::nullopt;
}

ReducedTiles Reductions::tiling_of(NodeId reduction) const {
  const Node& node = graph_[reduction];
  const Node& operand = graph_[node.operands[0]];
  if (operand.is<View>()) {
    if (auto tiling = match_windows(node, operand, operand.operands[0], graph_[operand.operands[0]])) return *tiling;
  }
  ReducedTiles tiling{node.operands[0], node.shape, Shape(node.shape.size(), 1)};
  for (const int axis : node.as<Reduce>()->axes) tiling.lengths[axis] = operand.shape[axis];
  return tiling;
}

std::optional<ReducedTiles> Reductions::through_view(const ReducedTiles& tiling) const {
  const Node& view = graph_[tiling.source];
  if (!view.is<View>()) return std::nullopt;
  const Node& operand = graph_[view.operands[0]];
  if (!is_reshape(view, operand) || without_unit_axes(view.shape) != without_unit_axes(operand.shape)) {
    return std::nullopt;
  }
  return ReducedTiles{view.operands[0], realign(tiling.counts, view.shape, operand.shape),
                      realign(tiling.lengths, view.shape, operand.shape)};
}

ReducedTiles Reductions::through_reduction(const ReducedTiles& tiling) const {
  ReducedTiles inner = tiling_of(tiling.source);
  const Shape& between = graph_[tiling.source].shape;
  const Shape lengths = realign(tiling.lengths, between, inner.counts);
  for (size_t axis = 0; axis < lengths.size(); ++axis) inner.lengths[axis] *= lengths[axis];
  inner.counts = realign(tiling.counts, between, inner.counts);
  return inner;
}

bool Reductions::is_uniform_in_tiles(const ReducedTiles& tiling) const {
  for (size_t axis = 0; axis < tiling.lengths.size(); ++axis) {
    if (tiling.lengths[axis] != 1 && varies(tiling.source, axis)) return false;
  }
  return true;
}

bool Reductions::centers(NodeId id) const {
  const Node& node = graph_[id];
  if (!node.is<Map>() || node.as<Map>()->op != Op::Sub || !graph_[node.operands[1]].is<View>()) return false;
  const Node& mean = graph_[graph_[node.operands[1]].operands[0]];
  return mean.is<Part>() && mean.as<Part>()->position == 0 && reducer_of(mean.operands[0]) == Reducer::Moments;
}

}  // namespace kw
