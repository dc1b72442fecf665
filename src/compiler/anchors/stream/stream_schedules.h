#pragma once

#include "compiler/tile/schedule.h"

namespace kw {

/// Schedules for a kernel with no contraction, whose speed is set by how it streams through memory: maps, rows held in
/// registers or passed over in a loop, reductions over outer axes, windows, split reductions and scans.
std::vector<Schedule> stream_schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip);

}  // namespace kw
