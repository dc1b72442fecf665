#include "compiler/fuse/timetable.h"

#include <algorithm>

namespace kw {

Timetable::Timetable(const Graph& graph, const Plan& plan)
    : aliases_(plan.aliases), graph_(graph), made_(graph.size()), readers_(graph.size()) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    made_[id] = graph[id].is<Input>() ? -1 : id;
    if ((!plan.aliases.contains(id) && !graph[id].is<Library>()) || plan.returned_views.contains(id)) continue;
    for (const NodeId operand : graph[id].operands) {
      if (!overwrites(graph, operand)) readers_[operand].insert(id);
      if (graph[id].is<Library>()) accesses_[memory_of(operand)].insert({id, false});
    }
  }
  for (const Kernel& kernel : plan.kernels) move(kernel, kernel.root);
}

bool Timetable::allows(const Kernel& kernel, NodeId statement, const std::vector<NodeId>& given) const {
  const auto is_ready = [&](NodeId it) {
    return std::ranges::count(given, it) > 0 || (made_[it] < statement && !passes_a_write(kernel, it, statement));
  };
  const auto is_in_time = [&](NodeId it) { return readers_[it].empty() || statement < *readers_[it].begin(); };
  return std::ranges::all_of(tensors_read(graph_, kernel), is_ready) &&
         std::ranges::all_of(tensors_written(graph_, kernel), is_in_time);
}

void Timetable::move(const Kernel& kernel, NodeId statement) {
  for (const NodeId tensor : tensors_written(graph_, kernel)) made_[tensor] = statement;
  for (const NodeId tensor : tensors_read(graph_, kernel)) {
    readers_[tensor].erase(kernel.root);
    readers_[tensor].insert(statement);
    std::multiset<Use>& all = accesses_[memory_of(tensor)];
    if (statement != kernel.root) all.erase(all.find({kernel.root, writes(kernel, tensor)}));
    all.insert({statement, writes(kernel, tensor)});
  }
}

NodeId Timetable::memory_of(NodeId tensor) const {
  while (aliases_.contains(tensor) && !graph_[tensor].operands.empty()) tensor = graph_[tensor].operands[0];
  return tensor;
}

bool Timetable::writes(const Kernel& kernel, NodeId tensor) const {
  return overwrites(graph_, kernel.root) && graph_[kernel.root].operands[1] == tensor;
}

bool Timetable::passes_a_write(const Kernel& kernel, NodeId tensor, NodeId statement) const {
  return std::ranges::any_of(accesses_.at(memory_of(tensor)), [&](const Use& use) {
    const bool is_passed =
        std::min(kernel.root, statement) <= use.first && use.first <= std::max(kernel.root, statement);
    return is_passed && use.first != kernel.root && (use.second || writes(kernel, tensor));
  });
}

}  // namespace kw
