#include "compiler/fuse/frozen.h"

#include <algorithm>

namespace kw {

std::vector<bool> frozen_nodes(const SourceGraph& source, const Graph& graph) {
  std::vector<bool> frozen(graph.size());
  std::vector<bool> varies(graph.size());
  for (NodeId id = 0; id < graph.size() && source.is_frozen; ++id) {
    const Node& node = graph[id];
    const auto any_operand = [&](const std::vector<bool>& has) {
      return std::any_of(node.operands.begin(), node.operands.end(), [&](NodeId operand) { return has[operand]; });
    };
    const Input* input = node.as<Input>();
    const Library* library = node.as<Library>();
    varies[id] = input != nullptr ? !source.is_frozen_input(input->position)
                                  : any_operand(varies) || node.is<Blank>() || node.is<Slot>() ||
                                        (library != nullptr && library->is_random) || depends_on_sizes(node);
    frozen[id] = !varies[id] && (input != nullptr || library != nullptr || any_operand(frozen));
  }
  return frozen;
}

}  // namespace kw
