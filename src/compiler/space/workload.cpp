#include "compiler/space/workload.h"

#include <algorithm>

namespace kw {

namespace {

bool is_on_grid(const Space& space, int axis) {
  const std::vector<int>& reducers = space.axes[axis].reducers;
  return reducers.empty() || reducers == std::vector{space.root};
}

}  // namespace

double evaluations(const Space& space, NodeId node, bool across_programs) {
  double total = 0;
  for (const int id : space.instances_of(node)) {
    const Instance& instance = space[id];
    double count = 1;
    for (const int axis : space.tiled_axes()) {
      const bool owned = std::count(instance.own_axes.begin(), instance.own_axes.end(), axis) > 0;
      if (owned || instance.depends_on(axis) || (across_programs && is_on_grid(space, axis))) {
        count *= generous(space.axes[axis].extent);
      }
    }
    total += count;
  }
  return total;
}

int64_t independent_points(const Space& space) {
  std::vector<int> axes = space.tiled_axes();
  std::erase_if(axes, [&](int axis) { return !is_on_grid(space, axis); });
  return typical(space.points(axes));
}

}  // namespace kw
