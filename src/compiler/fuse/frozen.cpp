#include "compiler/fuse/frozen.h"

#include <algorithm>

#include "compiler/anchors/contraction/quantised.h"

namespace kw {

std::vector<bool> frozen_nodes(const SourceGraph& source, const Graph& graph) {
  std::vector<bool> frozen(graph.size());
  std::vector<bool> varies(graph.size());
  std::vector<bool> holds_levels(graph.size());
  for (NodeId id = 0; id < graph.size() && source.is_frozen; ++id) {
    const Node& node = graph[id];
    const auto any_operand = [&](const std::vector<bool>& has) {
      return std::any_of(node.operands.begin(), node.operands.end(), [&](NodeId operand) { return has[operand]; });
    };
    const Input* input = node.as<Input>();
    const Library* library = node.as<Library>();
    // Quantised weights would take their full size again.
    const bool expands = node.is<Map>() && any_operand(holds_levels);
    holds_levels[id] = input != nullptr ? may_hold_levels(node.dtype) && node.shape.size() > 1
                                        : node.is<View>() && any_operand(holds_levels);
    varies[id] = input != nullptr ? !source.is_frozen_input(input->position)
                                  : any_operand(varies) || expands || node.is<Blank>() || node.is<Slot>() ||
                                        (library != nullptr && library->is_random) || depends_on_sizes(node);
    frozen[id] = !varies[id] && (input != nullptr || library != nullptr || any_operand(frozen));
  }
  return frozen;
}

std::vector<bool> perhaps_frozen_nodes(const SourceGraph& source, const Graph& graph) {
  std::vector<bool> frozen = frozen_nodes(source, graph);
  for (NodeId id = graph.size(); id-- > 0;) {
    for (const NodeId operand : graph[id].operands) frozen[operand] = frozen[operand] || frozen[id];
  }
  return frozen;
}

}  // namespace kw
