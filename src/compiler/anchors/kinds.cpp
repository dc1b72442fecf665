#include "compiler/anchors/kinds.h"

namespace kw {

const KernelKind& kind_of(const Graph& graph, const Space& space) {
  for (const KernelKind* kind : {&kRecurrenceKind, &kIterationKind, &kSortKind, &kAttentionKind, &kContractionKind}) {
    if (kind->matches(graph, space)) return *kind;
  }
  return kStreamKind;
}

std::vector<Schedule> schedules_for(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  return distinct(kind_of(graph, space).schedules(graph, kernel, space, chip));
}

}  // namespace kw
