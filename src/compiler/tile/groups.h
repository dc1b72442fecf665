#pragma once

#include "compiler/space/kernel.h"
#include "compiler/space/sides.h"

namespace kw {

/// Axes that a kernel treats as one, in row-major order. Each group is one axis of its tiles, loops and grid.
struct Group {
  std::vector<int> axes;
  int64_t extent = 1;  ///< the typical one, where it has run-time sizes
  Side side = Side::None;
  bool is_reduced = false;
  bool is_reused = false;
  /// Only the root reduces it, so programs may each take a part of it and leave partial results.
  bool may_split = false;
  bool is_stored_innermost = false;  ///< some large tensor is contiguous along it
};

/// The groups of a space, outermost in memory first. Axes join where that needs no division to find an element;
/// `flat` joins all that can be tiled alike. Around a contraction, only an image's rows are ever kept apart.
std::vector<Group> groups_of(const Graph& graph, const Kernel& kernel, const Space& space, bool flat);

}  // namespace kw
