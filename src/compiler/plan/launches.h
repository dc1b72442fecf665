#pragma once

#include "compiler/plan/tiler.h"

namespace kw {

struct Launch {
  std::string role;     ///< "kernel", "merge", "exact" or "exact_merge"
  std::string purpose;  ///< a sentence, for all but the first
  tile::Program program;
};

/// All that runs for one kernel, in order.
struct Launches {
  std::vector<tile::Buffer> inputs;
  std::vector<tile::Buffer> outputs;
  std::vector<tile::Buffer> scratch;
  std::vector<Launch> launches;
};

/// The kernel itself, the merging of its partial results if it splits a reduction, and if it is guarded, the same
/// again from the original operands, which runs only when they did not fit.
Launches launches_of(const Graph& graph, const Kernel& kernel, const Schedule& schedule, const Names& names,
                     const Chip& chip, bool with_fallback);

}  // namespace kw
