#pragma once

#include "compiler/host/work.h"
#include "compiler/target_machine.h"

namespace kw {

/// Whether a CUDA graph could stand for the plan, and there are launches enough for it to save some.
bool can_replay(const SourceGraph& source, const Graph& graph, const Plan& plan);

/// The host program of a PyTorch module: a `forward` that checks the call, and the functions that do its work.
host::Program module_program(const HostPlan& planned, const TargetTraits& traits);

}  // namespace kw
