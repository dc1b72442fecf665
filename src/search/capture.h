#pragma once

#include "compiler/ir/source_graph.h"
#include "judge/options.h"
#include "judge/worker.h"
#include "search/precision.h"

namespace kw {

struct Capture {
  SourceGraph graph;
  Tf32Permission permission;
  std::string json;  ///< that `graph` was read from
};

/// Traces the task on fake tensors in a worker of its own. Throws WorkerFailure.
Capture capture(ForkServer& server, const Task& task, double timeout_s);

/// The entry of the chip table that is nearest to the machine's GPU; the H100 where there is no GPU.
const Chip& chip_of(const Machine& machine);

}  // namespace kw
