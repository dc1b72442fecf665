#include "compiler/anchors/kinds.h"
#include "compiler/anchors/recurrence/recurrence.h"

namespace kw {

namespace {

std::vector<WholeProgram> programs(const Graph& graph, const Kernel& kernel, const Chip& chip) {
  std::vector<WholeProgram> all;
  for (const RecurrenceSchedule& schedule : recurrence_schedules(graph, kernel.root, chip)) {
    all.push_back(
        {to_string(schedule), schedule.estimated_seconds, [&graph, root = kernel.root, schedule](const Names& names) {
           return recurrence_program(graph, root, schedule, names);
         }});
  }
  return all;
}

}  // namespace

const KernelKind kRecurrenceKind{
    .matches = [](const Graph& graph, const Space& space) { return !computed<Recur>(graph, space).empty(); },
    .refusal = [](const Graph&, const Kernel&, const Space&, NodeId,
                  const TargetMachine&) { return Refusal("nothing shares a recurrence's kernel"); },
    .whole_programs = programs};

}  // namespace kw
