#pragma once

#include <optional>
#include <string>

#include "compiler/fuse/kernel.h"
#include "compiler/target_machine.h"

namespace kw {

/// The most elements that one program keeps in registers across several passes.
inline constexpr int64_t kLargestHeldRow = 32768;
/// The longest side of a contraction's tile.
inline constexpr int64_t kLongestTileSide = 256;

/// Why `kernel`, which has just taken in `node`, cannot be scheduled or would be slower for it; nothing if it is good.
std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel, NodeId node, const TargetMachine& target);

/// Whether the kernel computes each element of `node` exactly once, so that it can store it for others.
bool covers_once(const Graph& graph, const Space& space, NodeId node);

}  // namespace kw
