#include "compiler/anchors/contraction/quantised.h"

#include <algorithm>
#include <array>

namespace kw {

namespace {

constexpr size_t kLongestExpansion = 96;
/// For each element of the operand, with its scales.
constexpr double kMostStoredBytes = 1.5;
/// With these bits above it, a number below 2^22 is the float32 of itself plus this.
constexpr int64_t kBitsOfBias = 0x4B400000;
constexpr double kBias = 12582912;

bool is_half_or_single(DType dtype) { return compute_type(dtype) == DType::Float32 && dtype != DType::Float8; }

}  // namespace

bool takes_expansions(const Node& node) {
  const Contract* how = node.as<Contract>();
  return how != nullptr && how->anchor == Anchor::Tiles && !how->is_packed && how->summed.size() == 1;
}

bool is_thin_sum(const Node& node) { return node.is<Reduce>() && node.as<Reduce>()->thin == ThinPart::Products; }

bool may_hold_levels(DType dtype) { return dtype != DType::Bool && (byte_size(dtype) == 1 || dtype == DType::Int32); }

std::set<NodeId> expansion_of(const Graph& graph, NodeId operand) {
  std::set<NodeId> expansion;
  double bytes = 0;
  double level_bytes = 0;
  for (std::set<NodeId> waiting{operand}; !waiting.empty();) {
    const NodeId id = waiting.extract(*waiting.rbegin()).value();
    const Node& node = graph[id];
    if (const Node& read = node.is<View>() ? graph[node.operands[0]] : node; read.is<Input>()) {
      const int64_t count = std::min(typical(element_count(node.shape)), typical(element_count(read.shape)));
      const auto own = static_cast<double>(count * byte_size(node.dtype));
      bytes += own;
      level_bytes += may_hold_levels(node.dtype) ? own : 0;
    } else if (node.is<Map>() || node.is<View>()) {
      expansion.insert(id);
      waiting.insert(node.operands.begin(), node.operands.end());
    } else if (!node.is<Fill>() && !node.is<Iota>()) {
      return {};
    }
    if (expansion.size() > kLongestExpansion || checks_index(node)) return {};
  }
  const Node& expanded = graph[operand];
  const bool is_mostly_levels = 2 * level_bytes > bytes;
  const bool saves = bytes <= kMostStoredBytes * static_cast<double>(typical(element_count(expanded.shape)));
  return is_half_or_single(expanded.dtype) && is_mostly_levels && saves ? expansion : std::set<NodeId>{};
}

std::set<NodeId> expansions_in(const Graph& graph) {
  std::set<NodeId> found;
  for (const Node& node : graph.nodes) {
    const bool is_thin = is_thin_sum(node);
    if (!is_thin && !takes_expansions(node)) continue;
    for (const NodeId operand : is_thin ? graph[node.operands[0]].operands : node.operands)
      found.merge(expansion_of(graph, operand));
  }
  return found;
}

Value in_float32(Value expansion) {
  Builder& builder = expansion.builder();
  Node node = expansion.node();
  if (!is_float(node.dtype) && byte_size(node.dtype) <= 2) {
    const Value biased = expansion.to(DType::Int32) + kBitsOfBias;
    return biased.bits_as(DType::Float32) - kBias;
  }
  const Map* map = node.as<Map>();
  // Any other operation, such as a floor, could show the rounding of its operand.
  constexpr std::array kSmooth{Op::Cast, Op::Neg, Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Where};
  const bool is_smooth = node.is<View>() || (map != nullptr && std::ranges::count(kSmooth, map->op) > 0);
  if (!is_smooth || !is_half_or_single(node.dtype)) return expansion.to(DType::Float32);
  if (map != nullptr && map->op == Op::Cast) return in_float32(expansion.sibling(node.operands[0]));
  for (NodeId& operand : node.operands) {
    if (is_float(builder[operand].dtype)) operand = in_float32(expansion.sibling(operand)).id();
  }
  node.dtype = DType::Float32;
  return expansion.sibling(builder.add(std::move(node)));
}

}  // namespace kw
