#pragma once

#include <optional>
#include <string>

#include "compiler/space/kernel.h"
#include "compiler/target_machine.h"

namespace kw {

/// Why `kernel`, which has just taken in `node`, cannot be scheduled or would be slower for it; nothing if it is good.
std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel, NodeId node, const TargetMachine& target);

/// Whether the kernel computes each element of `node` exactly once, so that it can store it for others.
bool covers_once(const Graph& graph, const Space& space, NodeId node);

}  // namespace kw
