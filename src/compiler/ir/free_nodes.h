#pragma once

#include "compiler/ir/graph.h"

/// Nodes that hold nothing but their operand's values, and so are never worth a tensor of their own. `Nodes` is a
/// graph or a builder.
namespace kw {

template <class Nodes>
bool is_reshape(const Nodes& graph, const Node& node) {
  const View* view = node.as<View>();
  if (view == nullptr || !view->access.bounds.empty()) return false;
  const Shape& given = graph[node.operands[0]].shape;
  return element_count(given) == element_count(node.shape) &&
         flatten(view->access.coordinates, given) == flatten(axes_of(node.shape), node.shape);
}

template <class Nodes>
NodeId behind_views(const Nodes& graph, NodeId id) {
  while (graph[id].template is<View>()) id = graph[id].operands[0];
  return id;
}

/// Whether it is a cast to a type of more bytes.
template <class Nodes>
bool is_widening(const Nodes& graph, const Node& node) {
  return node.is<Map>() && node.as<Map>()->op == Op::Cast &&
         byte_size(node.dtype) > byte_size(graph[node.operands[0]].dtype);
}

inline bool is_implied_rounding(const Node& node) {
  return node.is<Map>() && node.as<Map>()->rounding == Rounding::Implied;
}

/// The float32 value itself, if the node only widens its implied rounding.
template <class Nodes>
NodeId before_rounding(const Nodes& graph, NodeId id) {
  const Node& node = graph[id];
  const bool undoes = is_widening(graph, node) && node.dtype == DType::Float32;
  return undoes && is_implied_rounding(graph[node.operands[0]]) ? graph[node.operands[0]].operands[0] : id;
}

}  // namespace kw
