#pragma once

#include "compiler/host/naming.h"
#include "hardware/chip.h"

namespace kw {

/// How the host calls one kernel's step.
struct StepCall {
  std::string function;
  std::vector<Extent> sizes;  ///< the run-time sizes that follow its tensors
};

/// A plan, ready to be written out as calls.
struct HostProgram {
  const SourceGraph& source;
  const Graph& graph;
  const Plan& plan;
  const Names& names;
  std::vector<StepCall> calls;  ///< by kernel
  bool is_replayed = false;     ///< as a CUDA graph
};

/// Whether a CUDA graph could stand for the plan, and there are launches enough for it to save some.
bool can_replay(const SourceGraph& source, const Graph& graph, const Plan& plan);

/// The module class whose `forward` runs the plan, after any functions that it leaves part of that to.
std::string module_class(const HostProgram& program, const Chip& chip);
/// The table that `module` checks the module against, if it does.
std::string built_for_table(const HostProgram& program, const std::string& module);

}  // namespace kw
