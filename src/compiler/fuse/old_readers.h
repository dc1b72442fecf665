#pragma once

#include <map>
#include <set>

#include "compiler/ir/graph.h"

namespace kw {

/// Finds what a write in place would spoil. Fusion may compute a node in any later kernel that needs it, so that is not
/// only what reads the old value after the write, but all that follows from it and is not yet sure to be in memory.
///
/// It is asked about a graph's Update nodes in their order.
class OldReaders {
 public:
  explicit OldReaders(const Graph& graph);

  /// Whether some update has this node as its target.
  bool is_target(NodeId node) const;
  bool is_read_once(NodeId node) const { return users_[node].size() == 1; }

  /// The nodes to store before `update` overwrites its target. One that comes after it has a single operand, which
  /// does not.
  std::set<NodeId> endangered_by(NodeId update) const;
  /// The update is made in place, and from it on the `saved` nodes are read from copies.
  void note_write(NodeId update, const std::set<NodeId>& saved);

 private:
  /// Its users that do not read a copy of it. An output's is past the last node.
  std::vector<NodeId> readers_of(NodeId node) const;
  bool reads_region(NodeId reader, NodeId version, const Region& region) const;
  bool reads_only_own_elements(const Node& update, const std::set<NodeId>& versions,
                               const std::set<NodeId>& dependents) const;

  const Graph& graph_;
  std::vector<std::vector<NodeId>> users_;
  std::set<NodeId> in_place_;
  std::map<NodeId, NodeId> saved_at_;
};

}  // namespace kw
