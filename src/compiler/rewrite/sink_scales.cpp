#include <cmath>
#include <optional>

#include "compiler/ir/free_nodes.h"
#include "compiler/ir/value.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

/// Beyond these, the sum without the factor could leave float32's range for values that models have.
constexpr double kLeastFactor = 0x1p-10;
constexpr double kMostFactor = 0x1p10;

struct Scaled {
  NodeId slice;
  double factor;
};

/// If `id` is a half-precision slice of a larger tensor, times a constant.
std::optional<Scaled> as_scaled_slice(const Builder& builder, NodeId id) {
  const Node& rounded = builder[id];
  if (!rounded.is<Map>() || rounded.as<Map>()->op != Op::Cast || byte_size(rounded.dtype) != 2) return std::nullopt;
  const Node& product = builder[rounded.operands[0]];
  if (!product.is<Map>() || product.as<Map>()->op != Op::Mul) return std::nullopt;
  for (int side = 0; side < 2; ++side) {
    const Fill* constant = builder[product.operands[side]].as<Fill>();
    const Node& wide = builder[product.operands[1 - side]];
    if (constant == nullptr || !is_widening(builder, wide)) continue;
    const Node& slice = builder[wide.operands[0]];
    const double factor = as_double(constant->value);
    const bool is_slice =
        slice.is<View>() && slice.as<View>()->access.bounds.empty() &&
        typical(element_count(slice.shape)) < typical(element_count(builder[slice.operands[0]].shape));
    if (is_slice && slice.dtype == rounded.dtype && factor >= kLeastFactor && factor <= kMostFactor)
      return Scaled{wide.operands[0], factor};
  }
  return std::nullopt;
}

}  // namespace

Graph sink_scales(const Graph& graph) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  return rebuild(graph, [&](Builder& builder, Node node, NodeId old) {
    if (!node.is<Contract>() || node.dtype != DType::Float32) return builder.add(node);
    const std::vector<NodeId> given = node.operands;
    double factor = 1;
    for (int side = 0; side < 2; ++side) {
      const NodeId read = graph[old].operands[side];
      if (users[read].size() > 1 || users[behind_views(graph, read)].size() > 1) continue;
      Node seen = builder[node.operands[side]];
      const bool is_viewed = seen.is<View>() && as_double(seen.as<View>()->fill) == 0;
      const std::optional<Scaled> scaled = as_scaled_slice(builder, is_viewed ? seen.operands[0] : node.operands[side]);
      if (!scaled) continue;
      factor *= scaled->factor;
      seen.operands = {scaled->slice};
      node.operands[side] = is_viewed ? builder.add(seen) : scaled->slice;
    }
    if (node.operands == given) return builder.add(node);
    return (Value(builder, builder.contract(node.operands[0], node.operands[1], node.shape, *node.as<Contract>())) *
            factor)
        .id();
  });
}

}  // namespace kw
