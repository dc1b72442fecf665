#pragma once

#include <set>

#include "compiler/tile/schedule.h"

namespace kw {

inline constexpr int kMostTileAxes = 3;

/// Schedules for an Ascend NPU, the largest tiles first. A core has no threads to hide its waits behind and moves
/// memory by strided transfers, so tiles are boxes with an aligned, contiguous last axis, as large as its buffers hold.
std::vector<Schedule> npu_schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip);

/// The source operators that compute in a type which the chip lacks, and so are left to the library.
std::set<int> operators_beyond(const NpuLimits& limits, const Graph& graph);

}  // namespace kw
