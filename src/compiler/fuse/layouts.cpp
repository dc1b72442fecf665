#include "compiler/fuse/layouts.h"

#include <algorithm>

#include "compiler/ir/value.h"
#include "compiler/space/sides.h"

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
  Order given;            ///< the order that it is then stored in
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

/// The order in which the operand of a view would have to lie for the view to be a reshape. Empty if it does, or none.
Order order_to_reshape(const Graph& graph, const Node& node) {
  constexpr size_t kMostAxes = 5;
  const View* view = node.as<View>();
  if (view == nullptr || !view->access.bounds.empty()) return {};
  const Shape& shape = graph[node.operands[0]].shape;
  if (shape.size() > kMostAxes || element_count(shape) != element_count(node.shape)) return {};
  const Index wanted = flatten(axes_of(node.shape), node.shape);
  Order order = axis_range(0, static_cast<int>(shape.size()));
  do {
    Coordinates at;
    for (const int axis : order) at.push_back(view->access.coordinates[axis]);
    if (flatten(at, in_order(shape, order)) == wanted) break;
  } while (std::ranges::next_permutation(order).found);
  return std::ranges::is_sorted(order) ? Order() : order;
}

/// Only outputs, and what contractions, scatters and the library read, have an order that is given.
std::vector<Fate> given_orders(const Graph& graph) {
  std::vector<Fate> fates(graph.size());
  const auto give = [&](NodeId id) {
    Fate& fate = fates[graph[id].is<View>() ? graph[id].operands[0] : id];
    if (fate.given.empty()) fate = {.is_given = true, .given = order_to_reshape(graph, graph[id])};
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<Map>() || node.is<View>() || node.is<Reduce>() || node.is<Part>()) continue;
    fates[id] = {.is_given = true};
    std::ranges::for_each(node.operands, give);
  }
  std::ranges::for_each(graph.outputs, give);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].is<Reduce>()) fates[id] = {};  // its result is small
    if (!graph[id].is<Map>()) fates[id].given.clear();
  }
  return fates;
}

class Arranger {
 public:
  /// With `follows_all`, a node takes the order of any operand, and not only of one that has been given another.
  Arranger(std::vector<Fate> fates, bool follows_all) : fates_(std::move(fates)), follows_all_(follows_all) {}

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
    const Node& node = builder[id];
    if (follows_all_) return node.is<View>() && builder[node.operands[0]].shape.size() == node.shape.size();
    return node.is<View>() && (orders_.contains(node.operands[0]) || has_channels_last(builder, node));
  }

  /// Whether the model itself has computed images in that order, as for a layer norm, and then put their channels
  /// second.
  static bool has_channels_last(const Builder& builder, const Node& view) {
    const Node& stored = builder[view.operands[0]];
    const Access& access = view.as<View>()->access;
    if (view.shape.size() < 4 || stored.shape.size() != view.shape.size() || stored.is<Input>()) return false;
    const Order order = order_of(flatten(access.coordinates, stored.shape), view.shape);
    return access.bounds.empty() && !order.empty() && order.back() == 1;
  }

  static bool reads_channels_last(const Builder& builder, const Node& convolution) {
    return convolution.as<Contract>()->lhs.coordinates.back().as_variable() == 1 &&
           !builder[convolution.operands[0]].is<Input>();
  }

  /// Empty for PyTorch's own.
  Order order_for(const Builder& builder, const Node& node, const Fate& fate) const {
    if (fate.is_given) return fate.given;
    if (is_convolution(node, 1) && (fate.is_contracted || !fate.leaves) &&
        (!is_depthwise(node) || is_moved(builder, node.operands[0]) || reads_channels_last(builder, node))) {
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
    // Whole rows can be read in any order.
    if (follows_all_ && !order.empty() && order.back() == std::ssize(order) - 1) return {};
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
  bool follows_all_;
  std::map<NodeId, Order> orders_;  ///< of the new nodes that are not in PyTorch's
};

/// A weight's gradient reads `g.view(-1, n).T`. As one view, that would be stored transposed.
void read_untransposed(Builder& builder, NodeId& operand, Access& access) {
  const Node node = builder[operand];
  if (!node.is<View>() || node.shape.size() != 2 || !node.as<View>()->access.bounds.empty()) return;
  const Coordinates& read = node.as<View>()->access.coordinates;
  if (read.empty() || !read.back().uses(0) || read.back().uses(1)) return;
  operand = builder.permute(operand, {1, 0});
  std::swap(access.coordinates[0], access.coordinates[1]);
}

Graph arranged(const Graph& graph, Arranger arranger) {
  return rebuild(graph,
                 [&](Builder& builder, const Node& node, NodeId old) { return arranger.add(builder, node, old); });
}

}  // namespace

bool has_chained_convolutions(const Graph& graph) {
  const std::vector<Fate> fates = fates_of(graph);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (is_convolution(graph[id], 1) && !is_depthwise(graph[id]) && fates[id].is_contracted && !fates[id].is_given)
      return true;
  }
  return false;
}

Graph with_channels_last(const Graph& graph) { return arranged(graph, {fates_of(graph), false}); }

Graph with_operands_orders(const Graph& graph) {
  const Graph plain = rebuild(graph, [](Builder& builder, Node node, NodeId /*old*/) {
    if (Contract* how = std::get_if<Contract>(&node.operation)) {
      read_untransposed(builder, node.operands[0], how->lhs);
      read_untransposed(builder, node.operands[1], how->rhs);
    }
    return builder.add(std::move(node));
  });
  return arranged(plain, {given_orders(plain), true});
}

}  // namespace kw
