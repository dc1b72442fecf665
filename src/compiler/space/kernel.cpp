#include "compiler/space/kernel.h"

#include <algorithm>

namespace kw {

namespace {

/// The axes of `at`, with those that its positions follow in the place of a gathered one.
std::vector<int> tiled_behind(const Space& space, const Coordinates& at) {
  std::set<int> axes;
  for (const int axis : variables_of(at)) {
    const int chooser = space.axes[axis].chosen_by;
    for (const int behind : chooser < 0 ? std::vector{axis} : space[chooser].uses) {
      if (space.axes[behind].chosen_by < 0) axes.insert(behind);
    }
  }
  return {axes.begin(), axes.end()};
}

}  // namespace

std::vector<NodeId> tensors_of(const Graph& graph, NodeId node) {
  if (!gives_tuple(graph[node])) return {node};
  std::vector<NodeId> parts;
  const size_t most = graph[node].is<Reduce>() ? std::max<size_t>(graph[node].operands.size(), 2) : graph.nodes.size();
  for (NodeId id = node + 1; id < graph.size() && parts.size() < most; ++id) {
    if (owner_of(graph, id) == node) parts.push_back(id);
  }
  return parts;
}

NodeId owner_of(const Graph& graph, NodeId tensor) {
  return graph[tensor].is<Part>() ? graph[tensor].operands[0] : tensor;
}

Destination destination_of(const Graph& graph, NodeId tensor, const Coordinates& at) {
  const Slot* slot = graph[tensor].as<Slot>();
  return slot != nullptr ? Destination{graph[tensor].operands[1], substitute(slot->region.at, at)}
                         : Destination{tensor, at};
}

Index stored_offset(const Graph& graph, NodeId tensor, const Coordinates& at) {
  const Destination destination = destination_of(graph, tensor, at);
  return flatten(destination.at, graph[destination.tensor].shape);
}

bool overwrites(const Graph& graph, NodeId node) {
  if (!graph[node].is<Slot>()) return false;
  const Node& destination = graph[graph[node].operands[1]];
  return !destination.is<Blank>() && !destination.is<View>();
}

std::vector<NodeId> tensors_written(const Graph& graph, const Kernel& kernel) {
  std::vector<NodeId> written = tensors_of(graph, kernel.sequel ? kernel.sequel->root : kernel.root);
  for (const NodeId node : kernel.side_outputs) {
    for (const NodeId tensor : tensors_of(graph, node)) written.push_back(tensor);
  }
  for (const Kernel& rider : kernel.riders) {
    for (const NodeId tensor : tensors_written(graph, rider)) written.push_back(tensor);
  }
  std::sort(written.begin(), written.end());
  return written;
}

std::vector<NodeId> tensors_passed(const Graph& graph, const Kernel& kernel) {
  return kernel.sequel ? tensors_of(graph, kernel.root) : std::vector<NodeId>{};
}

std::vector<NodeId> misfits_of(const Graph& graph, const Kernel& kernel) {
  const std::vector<int> guarded = computed<Guarded>(graph, kernel.space);
  if (guarded.empty()) return {};
  const std::vector<NodeId>& operands = graph[kernel.space[guarded[0]].node].operands;
  return {operands.begin() + 2, operands.end()};
}

std::vector<NodeId> tensors_read(const Graph& graph, const Kernel& kernel) {
  const std::vector<NodeId> misfits = misfits_of(graph, kernel);
  std::set<NodeId> read(misfits.begin(), misfits.end());
  for (const Space* space : {&kernel.space, kernel.exact_space ? &*kernel.exact_space : &kernel.space}) {
    for (const Instance& instance : space->instances) {
      if (instance.is_load) read.insert(instance.node);
    }
  }
  if (graph[kernel.root].is<Slot>()) read.insert(graph[kernel.root].operands[1]);
  for (const Kernel& rider : kernel.riders) {
    for (const NodeId tensor : tensors_read(graph, rider)) read.insert(tensor);
  }
  if (kernel.sequel) std::ranges::copy(tensors_read(graph, *kernel.sequel), std::inserter(read, read.end()));
  for (const NodeId tensor : tensors_passed(graph, kernel)) read.erase(tensor);
  std::vector<NodeId> ordered(read.begin(), read.end());
  std::ranges::sort(ordered, {}, [&](NodeId id) { return graph[id].is<Input>() ? id : -id; });
  return ordered;
}

std::set<int> operand_instances(const Graph& graph, const Space& space) {
  std::set<int> found;
  for (const int contraction : computed<Contract>(graph, space)) {
    for (const int operand : space[contraction].operands) found.merge(closure(space, operand));
  }
  return found;
}

std::vector<Traffic> traffic_of(const Graph& graph, const Kernel& kernel, const Space& space) {
  std::vector<Traffic> traffic;
  const auto add = [&](NodeId id, const Coordinates& at, bool is_store) {
    const Node& node = graph[id];
    const int64_t elements =
        std::min(typical(element_count(node.shape)), typical(space.points(tiled_behind(space, at))));
    const int64_t each = byte_size(node.dtype);
    traffic.push_back({flatten(at, node.shape), static_cast<double>(elements * each), is_store, each});
  };
  const std::set<int> contracted = operand_instances(graph, space);
  for (size_t id = 0; id < space.instances.size(); ++id) {
    const Instance& instance = space.instances[id];
    if (instance.is_load && !contracted.contains(static_cast<int>(id))) add(instance.node, instance.at, false);
  }
  add(kernel.root, space.root_at, true);
  for (const NodeId node : kernel.side_outputs) add(node, space[space.instances_of(node)[0]].at, true);
  std::stable_sort(traffic.begin(), traffic.end(),
                   [](const Traffic& a, const Traffic& b) { return a.bytes > b.bytes; });
  return traffic;
}

}  // namespace kw
