#include "compiler/fuse/layouts.h"

#include <algorithm>

#include "compiler/anchors/contraction/sides.h"
#include "compiler/ir/value.h"

namespace kw {

namespace {

/// Axis i of a stored tensor is axis order[i] of the node that it stands for.
using Order = std::vector<int>;

Order inverse_of(const Order& order) {
  Order inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int>(i);
  return inverse;
}

Shape in_order(const Shape& shape, const Order& order) {
  Shape stored;
  for (const int axis : order) stored.push_back(shape[axis]);
  return stored;
}

/// Such a convolution has little work for each element, too little to change their order on the way.
bool is_depthwise(const Node& convolution) {
  const Contract& how = *convolution.as<Contract>();
  return how.lhs.uses(1) && is_at_most(how.summed.back(), 3);
}

/// Where a node's value goes, short of passing through a contraction.
struct Fate {
  bool is_contracted = false;
  bool leaves = false;    ///< much of it ends in an output or a library call
  bool is_given = false;  ///< it is one, or a view of it is
};

std::vector<Fate> traced_back(const Graph& graph, std::vector<Fate> fates) {
  // A join is not moved out of the tensor that it may share with others.
  for (const NodeId output : graph.outputs)
    fates[output] = {fates[output].is_contracted, true, !graph[output].is<Join>()};
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    for (const NodeId operand : node.operands) {
      Fate& fate = fates[operand];
      const bool keeps_size = 2 * typical(element_count(node.shape)) >= typical(element_count(graph[operand].shape));
      fate.is_contracted |= node.is<Contract>() || fates[id].is_contracted;
      fate.leaves |= node.is<Library>() || (fates[id].leaves && keeps_size && !node.is<Contract>());
      fate.is_given |= node.is<Library>() || (fates[id].is_given && node.is<View>());
    }
  }
  return fates;
}

/// A join's pieces are laid out alike, so all count as contracted if the second of several is.
std::vector<Fate> fates_of(const Graph& graph) {
  std::vector<Fate> fates = traced_back(graph, std::vector<Fate>(graph.size()));
  for (NodeId id = 0; id < graph.size(); ++id) {
    const std::vector<NodeId>& pieces = graph[id].operands;
    if (graph[id].is<Join>() && pieces.size() > 2) fates[id].is_contracted |= fates[pieces[1]].is_contracted;
  }
  return traced_back(graph, std::move(fates));
}

class Arranger {
 public:
  explicit Arranger(const Graph& graph) : fates_(fates_of(graph)) {}

  NodeId add(Builder& builder, Node node, NodeId old) {
    if (node.is<Part>() && orders_.contains(node.operands[0])) {
      const Order order = orders_.at(node.operands[0]);
      return seen_as_given(builder, builder.part(node.operands[0], node.as<Part>()->position), order);
    }
    const Order order = order_for(builder, node, fates_[old]);
    const Order inverse = inverse_of(order);
    const Shape shape = node.shape;
    if (!order.empty()) node.shape = in_order(shape, order);
    if (Contract* how = std::get_if<Contract>(&node.operation)) {
      if (!order.empty()) {
        Coordinates point;
        for (const int axis : inverse) point.push_back(Index::variable(axis, node.shape[axis]));
        for (const Index& summed : axes_of(how->summed, static_cast<int>(shape.size()))) point.push_back(summed);
        how->lhs = how->lhs.at(point);
        how->rhs = how->rhs.at(point);
      }
      return seen_as_given(builder, builder.contract(node.operands[0], node.operands[1], node.shape, *how), order);
    }
    if (order.empty()) return builder.add(std::move(node));
    for (NodeId& operand : node.operands) operand = builder.permute(operand, order);
    if (Join* joined = std::get_if<Join>(&node.operation)) joined->axis = inverse[joined->axis];
    if (Reduce* reduce = std::get_if<Reduce>(&node.operation)) {
      for (int& axis : reduce->axes) axis = inverse[axis];
      if (gives_pair(reduce->reducer)) return orders_.insert_or_assign(builder.add(node), order).first->first;
    }
    return seen_as_given(builder, builder.add(std::move(node)), order);
  }

 private:
  NodeId seen_as_given(Builder& builder, NodeId stored, const Order& order) {
    if (order.empty()) return stored;
    orders_[stored] = order;
    return builder.permute(stored, inverse_of(order));
  }

  bool is_moved(const Builder& builder, NodeId id) const {
    return builder[id].is<View>() && orders_.contains(builder[id].operands[0]);
  }

  /// Empty for PyTorch's own.
  Order order_for(const Builder& builder, const Node& node, const Fate& fate) const {
    if (fate.is_given) return {};
    if (is_convolution(node, 1) && (fate.is_contracted || !fate.leaves) &&
        (!is_depthwise(node) || is_moved(builder, node.operands[0]))) {
      Order order = axis_range(0, static_cast<int>(node.shape.size()));
      std::rotate(order.begin() + 1, order.begin() + 2, order.end());
      return order;
    }
    if (!node.is<Map>() && !node.is<Reduce>() && !node.is<Join>()) return {};
    Order order;
    int64_t largest = 0;
    for (const NodeId operand : node.operands) {
      const Node& read = builder[operand];
      if (!is_moved(builder, operand)) continue;
      const Shape& stored = builder[read.operands[0]].shape;
      const Order found = order_of(flatten(read.as<View>()->access.coordinates, stored), read.shape);
      if (!found.empty() && typical(element_count(stored)) > largest) {
        largest = typical(element_count(stored));
        order = found;
      }
    }
    // An arg-max counts positions in the order of its axes.
    if (const Reduce* reduce = node.as<Reduce>()) {
      auto next = reduce->axes.begin();
      for (int& axis : order)
        axis = std::binary_search(reduce->axes.begin(), reduce->axes.end(), axis) ? *next++ : axis;
    }
    return std::is_sorted(order.begin(), order.end()) ? Order() : order;
  }

  /// The long axes by their strides, with those of extent one left in place. Empty for a broadcast.
  static Order order_of(const Index& offset, const Shape& shape) {
    Order order = axis_range(0, static_cast<int>(shape.size()));
    Order by_stride = order;
    std::erase_if(by_stride, [&](int axis) { return shape[axis] == 1; });
    if (!std::all_of(by_stride.begin(), by_stride.end(), [&](int axis) { return offset.uses(axis); })) return {};
    std::stable_sort(by_stride.begin(), by_stride.end(),
                     [&](int a, int b) { return stride_of(offset, a) > stride_of(offset, b); });
    auto next = by_stride.begin();
    for (int& axis : order) axis = shape[axis] == 1 ? axis : *next++;
    return order;
  }

  std::vector<Fate> fates_;
  std::map<NodeId, Order> orders_;  ///< of the new nodes that are not in PyTorch's
};

}  // namespace

bool has_chained_convolutions(const Graph& graph) {
  const std::vector<Fate> fates = fates_of(graph);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (is_convolution(graph[id], 1) && !is_depthwise(graph[id]) && fates[id].is_contracted && !fates[id].is_given)
      return true;
  }
  return false;
}

Graph with_channels_last(const Graph& graph) {
  Arranger arranger(graph);
  return rebuild(graph,
                 [&](Builder& builder, const Node& node, NodeId old) { return arranger.add(builder, node, old); });
}

}  // namespace kw
