#include "compiler/anchors/contraction/scaled_blocks.h"

#include <algorithm>

namespace kw {

namespace {

constexpr int64_t kLongestBlock = 256;
/// With fewer results, there are too few tiles unless the blocks run side by side.
constexpr int64_t kFewestResults = int64_t{1} << 18;
/// A sum comes within this many nodes of its products.
constexpr NodeId kFurthestSum = 32;

NodeId scaled_product(const Graph& graph, NodeId id, int depth) {
  const Node& node = graph[id];
  if (node.is<Contract>()) return depth > 0 ? id : -1;
  if (!node.is<Map>() || node.as<Map>()->op != Op::Mul || depth > 2) return -1;
  return std::max(scaled_product(graph, node.operands[0], depth + 1),
                  scaled_product(graph, node.operands[1], depth + 1));
}

}  // namespace

NodeId scaled_blocks_under(const Graph& graph, NodeId sum) {
  const Reduce* reduce = graph[sum].as<Reduce>();
  if (reduce == nullptr || reduce->reducer != Reducer::Sum || reduce->axes.size() != 1) return -1;
  const NodeId id = scaled_product(graph, graph[sum].operands[0], 0);
  if (id < 0 || typical(element_count(graph[sum].shape)) < kFewestResults) return -1;
  const Contract& how = *graph[id].as<Contract>();
  const bool is_short = how.summed.size() == 1 && is_at_most(how.summed[0], kLongestBlock);
  const bool is_batch = how.lhs.uses(reduce->axes[0]) && how.rhs.uses(reduce->axes[0]);
  return is_short && is_batch && byte_size(graph[graph[id].operands[0]].dtype) <= 2 ? id : -1;
}

bool has_scaled_blocks(const Graph& graph, NodeId contraction) {
  for (NodeId id = contraction; id < std::min(graph.size(), contraction + kFurthestSum); ++id) {
    if (scaled_blocks_under(graph, id) == contraction) return true;
  }
  return false;
}

}  // namespace kw
