#pragma once

#include "compiler/compiler.h"
#include "compiler/fuse/fusion.h"

namespace kw {

/// The option of a decision that leaves the work to PyTorch.
inline constexpr std::string_view kLibrary = "library";

/// A module taken as far as its kernels, for one set of decisions.
struct Decided {
  SourceGraph source;
  Graph graph;
  Plan plan;
  std::vector<Decision> decisions;
  bool is_replayed = false;
  bool is_overlapped = false;  ///< each launch starts while the one before it ends
};

/// Lowers, rewrites and fuses. Each decision on the way is that of `choices`, or else the cost model's.
Decided decide_module(SourceGraph source, const TargetMachine& target, const Choices& choices);

}  // namespace kw
