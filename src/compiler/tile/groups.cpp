#include "compiler/tile/groups.h"

#include <algorithm>
#include <limits>

namespace kw {

namespace {

/// Traffic below this share of the largest does not shape the tiles.
constexpr double kMinorShare = 0.2;
constexpr int64_t kShortestRow = 32;

/// Outermost first by the first offset that tells two axes apart. A window goes outside the axis it slides along.
std::vector<int> ordered_axes(const Space& space, const std::vector<Index>& offsets) {
  std::vector<int> axes = space.tiled_axes();
  const auto key = [&](int axis) {
    std::vector<double> strides;
    for (const Index& offset : offsets) {
      const double stride = stride_of(offset, axis);
      strides.push_back(stride == 0 ? std::numeric_limits<double>::max() : stride);
      if (strides.size() == 1) strides.push_back(space.axes[axis].in_output ? 0 : 1);
    }
    return strides;
  };
  std::stable_sort(axes.begin(), axes.end(), [&](int a, int b) { return key(a) > key(b); });
  return axes;
}

bool runs_on(const Index& index, int outer, int inner, Extent inner_extent) {
  const bool divided = std::any_of(index.terms().begin(), index.terms().end(), [&](const Index::Term& term) {
    return term.dividend && !runs_on(*term.dividend, outer, inner, inner_extent);
  });
  return !divided && index.factor_of(outer) == index.factor_of(inner) * inner_extent;
}

class Grouper {
 public:
  Grouper(const Graph& graph, const Kernel& kernel, const Space& space)
      : graph_(graph),
        space_(space),
        sides_(find_sides(graph, space)),
        is_root_stored_too_(std::count(kernel.side_outputs.begin(), kernel.side_outputs.end(), space[space.root].node) >
                            0) {
    const std::vector<Traffic> traffic = traffic_of(graph, kernel, space);
    if (sides_) {
      const Instance& contraction = space[sides_->instance];
      major_.push_back(flatten(contraction.at, graph[contraction.node].shape));
    }
    for (const Traffic& access : traffic) {
      if (access.bytes >= kMinorShare * traffic[0].bytes) major_.push_back(access.offset);
      all_.push_back(access.offset);
    }
    for (const Instance& instance : space.instances) {
      for (const Bound& bound : instance.bounds) all_.push_back(bound.value);
      if (graph[instance.node].is<Iota>()) all_.push_back(instance.position);
    }
  }

  std::vector<Group> run(bool flat) const {
    std::vector<Group> groups;
    for (const int axis : ordered_axes(space_, major_)) groups.push_back(single(axis));
    if (sides_) {
      const auto last = std::find_if(groups.rbegin(), groups.rend(), [](const Group& group) {
        return group.side == Side::Lhs && group.extent >= kShortestRow / 4;
      });
      const int row = flat || last == groups.rend() ? -1 : last->axes[0];
      join(groups, [&](const Group& outer, const Group& inner, bool adjacent) {
        return outer.side == Side::Rhs ? adjacent : inner.axes[0] != row;
      });
      return groups;
    }
    join(groups, [&](const Group& outer, const Group& inner, bool) {
      return std::all_of(all_.begin(), all_.end(), [&](const Index& index) {
        return runs_on(index, outer.axes.back(), inner.axes[0], space_.axes[inner.axes[0]].extent);
      });
    });
    // Dividing once for each row of a tile is cheap, so all that is not a row's own axis joins up.
    const auto last =
        std::find_if(groups.rbegin(), groups.rend(), [](const Group& group) { return !group.is_reduced; });
    const bool ends_row = last != groups.rend() && std::all_of(groups.rbegin(), last, [](const Group& group) {
                            return group.extent < kShortestRow;
                          });
    const int innermost = ends_row ? last->axes.back() : -1;
    join(groups, [&](const Group& outer, const Group& inner, bool) {
      const bool is_kept = outer.is_stored_innermost || inner.is_stored_innermost || inner.axes.back() == innermost;
      return flat || (!is_kept && !outer.is_reduced);
    });
    return groups;
  }

 private:
  Group single(int id) const {
    const Axis& axis = space_.axes[id];
    const bool root_reduces =
        graph_[space_[space_.root].node].is<Reduce>() && axis.reducers == std::vector{space_.root};
    return {{id},
            typical(axis.extent),
            sides_ ? sides_->of_axis[id] : Side::None,
            !axis.reducers.empty(),
            is_reused(axis),
            root_reduces && !axis.in_output && !is_root_stored_too_,
            std::any_of(major_.begin(), major_.end(), [&](const Index& offset) { return offset.factor_of(id) == 1; })};
  }

  /// Joins each group to the next one that is tiled alike, if `agrees`. The pair takes the inner one's place.
  template <class Agrees>
  void join(std::vector<Group>& groups, const Agrees& agrees) const {
    for (auto outer = groups.begin(); outer != groups.end();) {
      const Axis& first = space_.axes[outer->axes[0]];
      const auto inner = std::find_if(outer + 1, groups.end(), [&](const Group& group) {
        const Axis& other = space_.axes[group.axes[0]];
        return group.side == outer->side && other.reducers == first.reducers && other.in_output == first.in_output;
      });
      if (inner == groups.end() || !agrees(*outer, *inner, inner == outer + 1)) {
        ++outer;
        continue;
      }
      inner->axes.insert(inner->axes.begin(), outer->axes.begin(), outer->axes.end());
      inner->extent *= outer->extent;
      inner->is_stored_innermost = inner->is_stored_innermost || outer->is_stored_innermost;
      outer = groups.erase(outer);
    }
  }

  const Graph& graph_;
  const Space& space_;
  std::optional<Sides> sides_;
  bool is_root_stored_too_;  ///< under a view, and also as it is: only one of the two could be merged
  std::vector<Index> major_;
  std::vector<Index> all_;
};

}  // namespace

std::vector<Group> groups_of(const Graph& graph, const Kernel& kernel, const Space& space, bool flat) {
  return Grouper(graph, kernel, space).run(flat);
}

}  // namespace kw
