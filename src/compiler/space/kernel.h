#pragma once

#include <memory>
#include <optional>

#include "compiler/space/space.h"

namespace kw {

/// A fused group of nodes.
struct Kernel {
  NodeId root = -1;
  /// Nodes that it computes on the way to its root and stores for later kernels.
  std::vector<NodeId> side_outputs;
  Space space;
  /// If it computes a Guarded node: the same work from the original operands.
  std::optional<Space> exact_space;
  /// Small elementwise kernels that are too little for a launch of their own, and that its programs go on to do.
  std::vector<Kernel> riders;
  /// Elementwise work that alone reads the root. The launch that merges the root's parts does it too.
  std::shared_ptr<const Kernel> sequel;
};

/// The tensors that hold a node's value: itself, or the Parts of a pair or a tuple that the graph uses.
std::vector<NodeId> tensors_of(const Graph& graph, NodeId node);
/// The node that computes a tensor: itself, unless it is a Part.
NodeId owner_of(const Graph& graph, NodeId tensor);

/// Where an element of a tensor is stored: in the tensor itself, or for a Slot without positions in its destination.
struct Destination {
  NodeId tensor = -1;
  Coordinates at;
};
Destination destination_of(const Graph& graph, NodeId tensor, const Coordinates& at);
Index stored_offset(const Graph& graph, NodeId tensor, const Coordinates& at);

/// Whether the node is a Slot that overwrites a tensor with values in it, and so may run only once, and only in its
/// turn.
bool overwrites(const Graph& graph, NodeId node);

/// A Slot is among them, and its destination among those that are read.
std::vector<NodeId> tensors_written(const Graph& graph, const Kernel& kernel);
/// Those of a root that only the sequel reads. They are neither among the written nor among the read.
std::vector<NodeId> tensors_passed(const Graph& graph, const Kernel& kernel);
/// Each once: the computed ones, latest first, and then the inputs.
std::vector<NodeId> tensors_read(const Graph& graph, const Kernel& kernel);
/// The tallies that say when the exact space must run.
std::vector<NodeId> misfits_of(const Graph& graph, const Kernel& kernel);

/// A load outside any contraction's operands, or a store, as an offset over the space's axes.
struct Traffic {
  Index offset;
  double bytes = 0;  ///< that it moves through memory
  bool is_store = false;
  int64_t element_bytes = 0;
};

/// The largest first.
std::vector<Traffic> traffic_of(const Graph& graph, const Kernel& kernel, const Space& space);

/// The instances that a space's contraction reads its operands through.
std::set<int> operand_instances(const Graph& graph, const Space& space);

}  // namespace kw
