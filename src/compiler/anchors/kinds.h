#pragma once

#include <functional>
#include <map>

#include "compiler/target_machine.h"
#include "compiler/tile/frame.h"
#include "compiler/tile/schedule.h"

namespace kw {

struct Placement;

using Refusal = std::optional<std::string>;

/// The point of a tile program at which the value of a kernel's anchor is needed.
struct AnchorSite {
  tile::Builder& builder;
  const Graph& graph;
  const Space& space;
  const Schedule& schedule;
  const std::vector<Placement>& placements;  ///< by tiling
  const Index& key_part;                     ///< this program's, where the schedule splits the anchor's own loop
  const Frame& frame;
  std::function<tile::Value(Frame&, int instance)> evaluate;
};

/// A tile program that does all of a kernel's work, with no schedule of the tiler's.
struct WholeProgram {
  std::string name;
  double estimated_seconds = 0;
  std::function<tile::Program(const Names&)> write;
};

/// A kind of kernel: all that fusion, scheduling and the tiler ask of it. Each is in a folder of `anchors`.
struct KernelKind {
  bool (*matches)(const Graph&, const Space&);
  /// Why a space of the kernel, which has just taken in a node, is no longer one that it can run well.
  Refusal (*refusal)(const Graph&, const Kernel&, const Space&, NodeId taken, const TargetMachine&);
  /// For a GPU, the favourite first. The tiler writes all but the anchor.
  std::vector<Schedule> (*schedules)(const Graph&, const Kernel&, const Space&, const Chip&) = nullptr;
  /// The anchor's inner loop. Gives the instances that it computes, with their values.
  std::map<int, State> (*write)(const AnchorSite&) = nullptr;
  /// In the place of those two.
  std::vector<WholeProgram> (*whole_programs)(const Graph&, const Kernel&, const Chip&) = nullptr;
};

extern const KernelKind kRecurrenceKind;
extern const KernelKind kIterationKind;
extern const KernelKind kSortKind;
extern const KernelKind kAttentionKind;
extern const KernelKind kContractionKind;
/// Maps, reductions and scans, which is all that the others leave.
extern const KernelKind kStreamKind;

/// The first of those that matches.
const KernelKind& kind_of(const Graph& graph, const Space& space);

/// The schedules worth timing on a GPU for one of a kernel's spaces, the cost model's favourite first.
std::vector<Schedule> schedules_for(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip);

/// What no kernel that is built around matrix products can take in.
Refusal product_refusal(const Graph& graph, const Kernel& kernel, const Space& space, NodeId node,
                        const TargetMachine& target);

}  // namespace kw
