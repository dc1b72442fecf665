#include "compiler/anchors/kinds.h"

namespace kw {

const KernelKind& kind_of(const Graph& graph, const Space& space) {
  for (const KernelKind* kind : {&kRecurrenceKind, &kAttentionKind, &kContractionKind}) {
    if (kind->matches(graph, space)) return *kind;
  }
  return kStreamKind;
}

}  // namespace kw
