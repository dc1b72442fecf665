#pragma once

#include <functional>
#include <map>

#include "compiler/ir/graph.h"

namespace kw {

/// Appends nodes to a graph. It infers shapes and dtypes, merges equal nodes, composes views of views, and drops
/// identity views and casts and folds constants, so the id it returns may be an older node's.
class Builder {
 public:
  /// A reference into the graph: the next appended node invalidates it.
  const Node& operator[](NodeId id) const { return graph_[id]; }
  /// The source operator that new nodes are credited to.
  void set_source(int source) { source_ = source; }

  /// Any node, as it is but for the simplifications above. Its `source` is kept if set.
  NodeId add(Node node);

  NodeId fill(Scalar value, Shape shape, DType dtype);
  /// A Fill with the shape and dtype of `like`.
  NodeId fill_like(NodeId like, Scalar value);
  NodeId iota(Index value, Shape shape);
  /// Broadcasts the operands to one shape. Not for Cast and Bitcast.
  NodeId map(Op op, std::vector<NodeId> operands);
  NodeId cast(NodeId value, DType dtype);
  NodeId bitcast(NodeId value, DType dtype);
  NodeId view(NodeId value, Shape shape, Access access, Scalar fill = int64_t{0});
  NodeId reshape(NodeId value, Shape shape);
  /// Axis i of the result is axis order[i] of `value`.
  NodeId permute(NodeId value, const std::vector<int>& order);
  NodeId broadcast(NodeId value, Shape shape);
  NodeId reduce(Reducer reducer, NodeId value, std::vector<int> axes);
  /// Reads through operands that only permute, broadcast, slice or pad with zeros. With nothing to sum, it is a
  /// product.
  NodeId contract(NodeId lhs, NodeId rhs, Shape shape, Contract how);
  /// One half of a Reduce's pair.
  NodeId part(NodeId pair, int position);

  /// The graph with these outputs, without the nodes that they do not need.
  Graph finish(std::vector<NodeId> outputs) &&;

 private:
  NodeId add_view(Node node);
  NodeId add_map(Node node);
  NodeId append(Node node);

  Graph graph_;
  int source_ = -1;
  std::map<std::string, NodeId> known_;
};

/// The shape that both broadcast to.
Shape broadcast_shapes(const Shape& a, const Shape& b);

/// Rebuilds a graph node by node. `rule` gets each node with its operands already in the builder, and the id it had;
/// it returns the node's replacement, `builder.add(node)` if it has no better one.
Graph rebuild(const Graph& graph, const std::function<NodeId(Builder& builder, const Node& node, NodeId old)>& rule);

}  // namespace kw
