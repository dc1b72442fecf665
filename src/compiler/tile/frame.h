#pragma once

#include <map>

#include "compiler/space/space.h"
#include "compiler/tile/accumulate.h"

namespace kw {

/// Where in a space a tile program stands: the positions that its axes have here, and what it has computed there.
class Frame {
 public:
  Frame(tile::Builder& builder, const Graph& graph, const Space& space);

  /// What to call a run of axes: by the first and the last of them.
  std::string name_of(const std::vector<int>& axes) const;

  /// Puts `axes`, taken together in row-major order, at `position`, which may run past their end. What was computed
  /// from their former position is forgotten.
  void bind(const std::vector<int>& axes, const Index& position);
  bool is_bound(int axis) const { return axes_[axis].has_value(); }

  /// An expression of the space's axes as one of the tile program's values.
  Index at(const Index& index) const;
  Coordinates at(const Coordinates& coordinates) const;
  std::vector<Bound> at(const std::vector<Bound>& bounds) const;
  /// The conditions under which `axes` are within their extents.
  std::vector<Bound> inside(const std::vector<int>& axes) const;
  /// The conditions under which `coordinates`, which are over the space's axes, lie in a tensor of this shape.
  std::vector<Bound> inside(const Coordinates& coordinates, const Shape& shape) const;
  /// The conditions under which `axes` are at a real point: within their extents and the space's guards.
  std::vector<Bound> real(const std::vector<int>& axes) const;

  /// By instance.
  std::map<int, State> values;

 private:
  tile::Builder* builder_;
  const Space* space_;
  std::vector<std::string> names_;
  std::vector<std::optional<Index>> axes_;
  std::vector<Bound> inside_;
};

}  // namespace kw
