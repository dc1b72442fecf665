#include "compiler/anchors/kinds.h"
#include "compiler/anchors/stream/stream_schedules.h"

namespace kw {

const KernelKind kStreamKind{
    .matches = [](const Graph&, const Space&) { return true; },
    .refusal = [](const Graph&, const Kernel&, const Space&, NodeId, const TargetMachine&) { return Refusal(); },
    .schedules = stream_schedules};

}  // namespace kw
