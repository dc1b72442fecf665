#pragma once

#include <map>
#include <utility>

#include "compiler/fuse/fusion.h"

namespace kw {

/// When the host program makes each tensor and first reads it, by the node whose statement does so.
class Timetable {
 public:
  Timetable(const Graph& graph, const Plan& plan);

  /// Whether the kernel could run as part of that statement instead, which hands it the tensors that are `given`.
  bool allows(const Kernel& kernel, NodeId statement, const std::vector<NodeId>& given = {}) const;
  void move(const Kernel& kernel, NodeId statement);
  /// The statements that read a tensor, but for those that only return it or a view of it.
  const std::set<NodeId>& readers(NodeId tensor) const { return readers_[tensor]; }

 private:
  /// A statement that reads some memory, and whether it overwrites it too.
  using Use = std::pair<NodeId, bool>;

  NodeId memory_of(NodeId tensor) const;
  bool writes(const Kernel& kernel, NodeId tensor) const;
  /// Whether the move would reorder two uses of the tensor's memory, or join them, of which one is a write.
  bool passes_a_write(const Kernel& kernel, NodeId tensor, NodeId statement) const;

  const std::set<NodeId>& aliases_;
  std::map<NodeId, std::multiset<Use>> accesses_;  ///< by memory
  const Graph& graph_;
  std::vector<NodeId> made_;
  std::vector<std::set<NodeId>> readers_;
};

}  // namespace kw
