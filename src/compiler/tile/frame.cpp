#include "compiler/tile/frame.h"

#include <algorithm>

#include "base/error.h"
#include "compiler/tile/axis_names.h"

namespace kw {

namespace {

/// Those that may be negative, as only run-time sizes allow. The range of `index` holds only where they are not.
Coordinates doubtful_dividends(const Index& index) {
  Coordinates found;
  for (const Index::Term& term : index.terms()) {
    if (!term.dividend) continue;
    if (term.dividend->range().low < 0) found.push_back(*term.dividend);
    for (const Index& inner : doubtful_dividends(*term.dividend)) found.push_back(inner);
  }
  return found;
}

}  // namespace

Frame::Frame(tile::Builder& builder, const Graph& graph, const Space& space)
    : builder_(&builder),
      space_(&space),
      names_(axis_names(graph, space)),
      axes_(space.axes.size()),
      inside_(space.axes.size()) {}

std::string Frame::name_of(const std::vector<int>& axes) const {
  return axes.size() == 1 ? names_[axes[0]] : names_[axes[0]] + "_" + names_[axes.back()];
}

void Frame::bind(const std::vector<int>& axes, const Index& position) {
  Shape extents;
  for (const int axis : axes) extents.push_back(space_->axes[axis].extent);
  const Coordinates each = unflatten(position, extents);
  if (axes.size() > 1) builder_->named(position, name_of(axes));
  for (size_t i = 0; i < axes.size(); ++i) {
    axes_[axes[i]] = each[i];
    if (each[i].terms().size() == 1 && each[i].terms()[0].dividend) builder_->named(each[i], names_[axes[i]]);
    inside_[axes[i]] = {position, element_count(extents)};
    std::erase_if(values, [&](const auto& entry) { return (*space_)[entry.first].depends_on(axes[i]); });
  }
}

Index Frame::at(const Index& index) const {
  return index.substitute([&](int axis, Extent) {
    const std::optional<Index>& position = axes_[axis];
    if (!position) broken("an axis is used before it has a position");
    return *position;
  });
}

Coordinates Frame::at(const Coordinates& coordinates) const {
  Coordinates moved;
  for (const Index& index : coordinates) moved.push_back(at(index));
  return moved;
}

std::vector<Bound> Frame::at(const std::vector<Bound>& bounds) const {
  std::vector<Bound> moved;
  for (const Bound& bound : bounds) {
    if (!bound.always_holds()) moved.push_back({at(bound.value), bound.limit});
  }
  return moved;
}

std::vector<Bound> Frame::inside(const std::vector<int>& axes) const {
  std::vector<Bound> bounds;
  for (const int axis : axes) bounds.push_back(inside_[axis]);
  return bounds;
}

std::vector<Bound> Frame::inside(const Coordinates& coordinates, const Shape& shape) const {
  std::vector<Bound> bounds = inside(variables_of(coordinates));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!Bound{coordinates[axis], shape[axis]}.always_holds()) bounds.push_back({at(coordinates[axis]), shape[axis]});
    for (const Index& dividend : doubtful_dividends(coordinates[axis]))
      bounds.push_back({at(dividend), Extent::unbounded()});
  }
  return bounds;
}

std::vector<Bound> Frame::real(const std::vector<int>& axes) const {
  std::vector<Bound> bounds = inside(axes);
  for (const Bound& guard : space_->guards) {
    if (std::any_of(axes.begin(), axes.end(), [&](int axis) { return guard.value.uses(axis); })) {
      bounds.push_back({at(guard.value), guard.limit});
    }
  }
  return bounds;
}

}  // namespace kw
