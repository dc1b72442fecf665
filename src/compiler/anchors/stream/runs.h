#pragma once

#include <optional>

#include "compiler/tile/schedule.h"

namespace kw {

/// The axes of a thin matmul whose weights are runs of bit fields (see contraction/bit_fields.h).
struct RunAxes {
  std::vector<int> across;  ///< of the matmul's own sum, over its runs
  std::vector<int> within;  ///< the words of a run, then the fields of a word
};

/// Nothing unless the kernel has such a matmul, and all its sums within a run are alike.
std::optional<RunAxes> find_runs(const Graph& graph, const Space& space);

/// Each thread holds one run of several rows of weights, so that no value moves between threads before the last sum.
/// None for any other kernel.
std::vector<Schedule> run_schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip);

}  // namespace kw
