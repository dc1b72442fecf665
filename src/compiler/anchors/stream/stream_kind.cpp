#include "compiler/anchors/kinds.h"
#include "compiler/anchors/stream/runs.h"
#include "compiler/anchors/stream/stream_schedules.h"

namespace kw {

namespace {

std::vector<Schedule> schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  std::vector<Schedule> by_runs = run_schedules(graph, kernel, space, chip);
  return by_runs.empty() ? stream_schedules(graph, kernel, space, chip) : by_runs;
}

}  // namespace

const KernelKind kStreamKind{
    .matches = [](const Graph&, const Space&) { return true; },
    .refusal = [](const Graph&, const Kernel&, const Space&, NodeId, const TargetMachine&) { return Refusal(); },
    .schedules = schedules};

}  // namespace kw
