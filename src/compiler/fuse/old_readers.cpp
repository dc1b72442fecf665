#include "compiler/fuse/old_readers.h"

#include <algorithm>

#include "compiler/space/space.h"

namespace kw {

namespace {

/// Whether it is computed where it stands in the graph, however the rest is fused.
bool stays(const Node& node) {
  return node.is<Library>() || node.is<Copy>() || node.is<Update>() || node.is<Slot>() || runs_alone(node) ||
         node.is<Sort>();
}

bool may_meet(const Coordinates& a, const Coordinates& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](const Index& x, const Index& y) {
    return x.range().low <= y.range().high && y.range().low <= x.range().high;
  });
}

}  // namespace

OldReaders::OldReaders(const Graph& graph) : graph_(graph), users_(users_of(graph)) {}

bool OldReaders::is_target(NodeId node) const {
  return std::any_of(users_[node].begin(), users_[node].end(), [&](NodeId user) {
    return user >= 0 && graph_[user].is<Update>() && graph_[user].operands[1] == node;
  });
}

std::vector<NodeId> OldReaders::readers_of(NodeId node) const {
  std::vector<NodeId> readers = users_[node];
  std::replace(readers.begin(), readers.end(), -1, graph_.size());
  const auto saved = saved_at_.find(node);
  std::erase_if(readers, [&](NodeId reader) {
    return (saved != saved_at_.end() && reader >= saved->second) ||
           (saved_at_.contains(reader) && saved_at_.at(reader) < reader);
  });
  return readers;
}

bool OldReaders::reads_region(NodeId reader, NodeId version, const Region& region) const {
  if (reader == graph_.size()) return true;
  const Node& node = graph_[reader];
  if (const View* view = node.as<View>()) return may_meet(view->access.coordinates, region.at);
  if (const Contract* how = node.as<Contract>(); how != nullptr && node.operands.size() == 2) {
    return (node.operands[0] == version && may_meet(how->lhs.coordinates, region.at)) ||
           (node.operands[1] == version && may_meet(how->rhs.coordinates, region.at));
  }
  return true;
}

/// As `x[1:] *= 2` does. The program that stores an element is then the only one to load it.
bool OldReaders::reads_only_own_elements(const Node& update, const std::set<NodeId>& versions,
                                         const std::set<NodeId>& dependents) const {
  if (update.operands.size() > 2) return false;
  const Space space = find_space(graph_, update.operands[0], [&](NodeId id) { return !dependents.contains(id); });
  const Index stored = flatten(substitute(update.as<Update>()->region.at, space.root_at), update.shape);
  return std::all_of(space.instances.begin(), space.instances.end(), [&](const Instance& it) {
    if (it.is_load) return !versions.contains(it.node) || flatten(it.at, update.shape) == stored;
    return it.own_axes.empty();
  });
}

std::set<NodeId> OldReaders::endangered_by(NodeId update) const {
  const Node& write = graph_[update];
  std::set<NodeId> versions{write.operands[1]};
  while (in_place_.contains(*versions.begin())) versions.insert(graph_[*versions.begin()].operands[1]);
  std::set<NodeId> endangered;
  std::set<NodeId> dependents;
  bool feeds_values = false;
  for (std::set<NodeId> waiting = versions; !waiting.empty();) {
    const NodeId id = waiting.extract(waiting.begin()).value();
    const Node& node = graph_[id];
    const bool is_version = versions.contains(id);
    // A result is stored where it stands, unless it is only a view.
    const bool is_alias = is_version || (node.is<View>() && versions.contains(node.operands[0]));
    if (!is_version) dependents.insert(id);
    for (const NodeId reader : readers_of(id)) {
      if (is_version && !reads_region(reader, id, write.as<Update>()->region)) continue;
      if (reader < update) {
        if (!stays(graph_[reader])) waiting.insert(reader);
      } else if (reader == update) {
        feeds_values |= id == write.operands[0] && !is_version;
        const auto uses = std::count(write.operands.begin(), write.operands.end(), id);
        if (uses > (id == write.operands[is_version ? 1 : 0] ? 1 : 0)) endangered.insert(id);
      } else if (reader < graph_.size() || is_alias) {
        const bool is_piece =
            reader < graph_.size() && (graph_[reader].is<Part>() || (is_version && graph_[reader].is<View>()));
        endangered.insert(is_piece ? reader : id);
      }
    }
  }
  if (feeds_values && !reads_only_own_elements(write, versions, dependents)) endangered.insert(write.operands[0]);
  return endangered;
}

void OldReaders::note_write(NodeId update, const std::set<NodeId>& saved) {
  in_place_.insert(update);
  for (const NodeId node : saved) saved_at_.emplace(node, update);
}

}  // namespace kw
