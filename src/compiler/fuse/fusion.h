#pragma once

#include <functional>
#include <string>

#include "compiler/space/kernel.h"
#include "compiler/target_machine.h"

namespace kw {

/// A contraction that several kernels read: each could compute it again instead of one storing it.
struct Recomputable {
  NodeId node = -1;
  bool looks_cheaper = false;
  bool is_recomputed = false;
};

struct Refused {
  NodeId node = -1;
  NodeId reader = -1;  ///< the root of the kernel that did not take it
  std::string reason;
};

struct Plan {
  std::vector<Kernel> kernels;  ///< by root, which is an order that they can run in
  /// What the host makes with no kernel: views of tensors in memory, empty tensors, and blanks.
  std::set<NodeId> aliases;
  std::set<NodeId> returned_views;  ///< the aliases that are outputs and nothing else, and so are made last
  std::vector<Recomputable> recomputable;
  std::vector<Refused> refused;
  /// By node: whether it is computed once. Those that `fuse` was given are, and the constants that they need in memory.
  std::vector<bool> frozen;
};

/// Groups a graph's nodes into kernels.
///
/// Cheap elementwise work and views are computed wherever they are needed. Every other node starts with a kernel of its
/// own; then, from the last to the first, each moves into the first kernel that reads it unless there is a reason not
/// to, and is stored from there if later kernels need it too.
///
/// No kernel mixes nodes that are `frozen` with others, but for views and widening casts.
Plan fuse(const Graph& graph, const TargetMachine& target, const std::function<bool(const Recomputable&)>& recomputes,
          std::vector<bool> frozen = {});

}  // namespace kw
