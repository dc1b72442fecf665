#include "compiler/fuse/joins.h"

#include <algorithm>
#include <set>

#include "compiler/ir/value.h"

namespace kw {

namespace {

constexpr size_t kMostFusedPieces = 4;
/// A run starts on a multiple of this many elements, so that it is as aligned as any other tensor.
constexpr int64_t kAlignment = 16;

bool begins_with(const Node& whole, const Node& part) {
  return whole.as<Join>()->axis == part.as<Join>()->axis && part.operands.size() <= whole.operands.size() &&
         std::equal(part.operands.begin(), part.operands.end(), whole.operands.begin());
}

/// For each Join, the longest one that begins with it.
std::map<NodeId, NodeId> longest_joins(const Graph& graph) {
  std::map<NodeId, std::vector<NodeId>> by_first_piece;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].is<Join>()) by_first_piece[graph[id].operands[0]].push_back(id);
  }
  std::map<NodeId, NodeId> longest;
  for (auto& [piece, joins] : by_first_piece) {
    std::stable_sort(joins.begin(), joins.end(),
                     [&](NodeId a, NodeId b) { return graph[a].operands.size() > graph[b].operands.size(); });
    for (const NodeId id : joins) {
      longest[id] =
          *std::find_if(joins.begin(), joins.end(), [&](NodeId other) { return begins_with(graph[other], graph[id]); });
    }
  }
  return longest;
}

Graph flattened(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, Node node, NodeId /*old*/) {
    const Join* inner = node.is<Join>() ? builder[node.operands[0]].as<Join>() : nullptr;
    if (inner != nullptr && inner->axis == node.as<Join>()->axis) {
      const std::vector<NodeId>& first = builder[node.operands[0]].operands;
      node.operands.insert(node.operands.erase(node.operands.begin()), first.begin(), first.end());
    }
    return builder.add(std::move(node));
  });
}

/// By node: whether it is elementwise work after a contraction or reduction, and so has a kernel in any case.
std::vector<bool> epilogues(const Graph& graph) {
  std::vector<bool> found(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto continues = [&](NodeId operand) {
      return found[operand] && element_count(graph[operand].shape) == element_count(node.shape);
    };
    found[id] =
        node.is<Contract>() || node.is<Reduce>() ||
        ((node.is<Map>() || node.is<View>()) && std::any_of(node.operands.begin(), node.operands.end(), continues));
  }
  return found;
}

/// By node: whether its readers want it in memory, because they read it many times or are not kernels.
std::vector<bool> wanted_in_memory(const Graph& graph) {
  std::vector<bool> wanted(graph.size());
  for (const NodeId output : graph.outputs) wanted[output] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const bool slides = node.is<View>() && node.shape.size() > graph[node.operands[0]].shape.size() &&
                        typical(element_count(node.shape)) > typical(element_count(graph[node.operands[0]].shape));
    if (!node.is<Contract>() && !node.is<Library>() && !slides && !(node.is<View>() && wanted[id])) continue;
    for (const NodeId operand : node.operands) wanted[operand] = true;
  }
  return wanted;
}

/// The pieces that have been given their place in one blank.
struct Filling {
  std::vector<NodeId> nodes;  ///< the blank, then the slots
  int64_t length = 0;
};

NodeId slot_for(Value piece, Value blank, int axis, int64_t start) {
  Coordinates at = axes_of(piece.shape());
  at[axis] = at[axis] + start;
  const Index position = flatten(at, blank.shape());
  const Extent all = element_count(blank.shape());
  const int64_t first = is_run_time(all) ? 0 : position.constant() / kAlignment * kAlignment;
  const Value run = blank.reshaped({all}).sliced(0, first, is_run_time(all) ? all : (position - first).end());
  return piece.builder().add({Slot{{{position - first}}}, {piece.id(), run.id()}, piece.shape(), piece.dtype()});
}

}  // namespace

bool has_joins(const Graph& graph) {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [](const Node& node) { return node.is<Join>(); });
}

Graph with_worthwhile_joins(const Graph& graph) {
  if (!has_joins(graph)) return graph;
  const Graph flat = flattened(graph);
  const std::map<NodeId, NodeId> longest = longest_joins(flat);
  const std::vector<bool> is_epilogue = epilogues(flat);
  const std::vector<bool> is_wanted = wanted_in_memory(flat);
  std::set<NodeId> kept;
  for (const auto& [id, whole] : longest) {
    const std::vector<NodeId>& pieces = flat[id].operands;
    int64_t computed = 0;
    for (const NodeId piece : pieces) computed += is_epilogue[piece] ? typical(element_count(flat[piece].shape)) : 0;
    const bool has_kernels = 2 * computed >= typical(element_count(flat[id].shape));
    if (pieces.size() > kMostConcatenated || (has_kernels && (is_wanted[id] || pieces.size() > kMostFusedPieces)))
      kept.insert(whole);
  }
  return rebuild(flat, [&](Builder& builder, const Node& node, NodeId old) {
    if (!node.is<Join>() || kept.contains(longest.at(old))) return builder.add(node);
    std::vector<Value> pieces;
    for (const NodeId piece : node.operands) pieces.emplace_back(builder, piece);
    const int axis = node.as<Join>()->axis;
    return concatenated(pieces, axis, node.shape[axis]).id();
  });
}

Graph with_joins_in_place(const Graph& graph) {
  if (!has_joins(graph)) return graph;
  const std::map<NodeId, NodeId> longest = longest_joins(graph);
  std::map<NodeId, Filling> fillings;
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId old) {
    if (!node.is<Join>()) return builder.add(node);
    const int axis = node.as<Join>()->axis;
    const NodeId whole = longest.at(old);
    const Value blank(builder, builder.add({Blank{whole}, {}, graph[whole].shape, node.dtype}));
    Filling& filling = fillings.try_emplace(whole, Filling{{blank.id()}}).first->second;
    while (filling.nodes.size() <= node.operands.size()) {
      const Value piece(builder, node.operands[filling.nodes.size() - 1]);
      filling.nodes.push_back(slot_for(piece, blank, axis, filling.length));
      filling.length += fixed(piece.extent(axis));
    }
    const Value filled(builder, builder.add({Filled{}, filling.nodes, blank.shape(), node.dtype}));
    return filled.sliced(axis, 0, node.shape[axis]).id();
  });
}

}  // namespace kw
