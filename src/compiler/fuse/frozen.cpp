#include "compiler/fuse/frozen.h"

#include <algorithm>
#include <set>

namespace kw {

namespace {

/// The work that unpacks quantised weights for a sum of products. It is done in registers at every call, as reading its
/// result would take longer.
std::set<NodeId> unpacking_nodes(const Graph& graph) {
  std::set<NodeId> found;
  for (const Node& sum : graph.nodes) {
    if (!sum.is<Reduce>() || sum.as<Reduce>()->thin != ThinPart::Products) continue;
    const NodeId weights = graph[sum.operands[0]].operands.back();
    std::set<NodeId> work;
    int64_t bytes = 0;
    int64_t count = 0;
    for (std::set<NodeId> waiting{weights}; !waiting.empty();) {
      const NodeId id = waiting.extract(*waiting.rbegin()).value();
      const Node& node = graph[id];
      const int64_t elements = typical(element_count(node.shape));
      if (node.is<Map>() || node.is<View>()) {
        waiting.insert(node.operands.begin(), node.operands.end());
        if (node.is<Map>()) work.insert(id);
        if (id != weights && node.is<Map>()) count = std::max(count, elements);
      } else if (!node.is<Fill>() && !node.is<Iota>()) {
        bytes += elements * byte_size(node.dtype);
      }
    }
    if (2 * bytes <= 3 * count) found.merge(work);
  }
  return found;
}

}  // namespace

std::vector<bool> frozen_nodes(const SourceGraph& source, const Graph& graph) {
  std::vector<bool> frozen(graph.size());
  std::vector<bool> varies(graph.size());
  const std::set<NodeId> unpacking = source.is_frozen ? unpacking_nodes(graph) : std::set<NodeId>();
  for (NodeId id = 0; id < graph.size() && source.is_frozen; ++id) {
    const Node& node = graph[id];
    const auto any_operand = [&](const std::vector<bool>& has) {
      return std::any_of(node.operands.begin(), node.operands.end(), [&](NodeId operand) { return has[operand]; });
    };
    const Input* input = node.as<Input>();
    const Library* library = node.as<Library>();
    varies[id] = input != nullptr
                     ? !source.is_frozen_input(input->position)
                     : any_operand(varies) || unpacking.contains(id) || node.is<Blank>() || node.is<Slot>() ||
                           (library != nullptr && library->is_random) || depends_on_sizes(node);
    frozen[id] = !varies[id] && (input != nullptr || library != nullptr || any_operand(frozen));
  }
  return frozen;
}

}  // namespace kw
