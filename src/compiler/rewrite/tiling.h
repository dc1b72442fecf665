#pragma once

#include <functional>
#include <optional>

#include "compiler/ir/value.h"

namespace kw {

/// Reductions over axes and pools whose windows do not overlap, as one thing: each axis of `source` is cut into
/// `counts` tiles of `lengths` elements, and each tile is reduced to one element. Elements past the last are unread.
struct ReducedTiles {
  NodeId source = -1;
  Shape counts;
  Shape lengths;

  /// The same tiles of a tensor of the same shape.
  ReducedTiles of(NodeId other) const { return {other, counts, lengths}; }
};

/// Reduces the tiles of `x`, to the shape `tiling.counts`. A pair may have more axes, of extent one.
Value reduce_tiles(Reducer reducer, Value x, const ReducedTiles& tiling);
/// The first element of each tile.
Value first_of_tiles(Value x, const ReducedTiles& tiling);

/// The graph that a pass reads, with what the passes over reductions ask about it. Ids are that graph's.
class Reductions {
 public:
  /// The replacement of a node, in any shape with its number of elements, or nothing to keep it.
  using Rule = std::function<std::optional<Value>(const Reductions& graph, NodeId id)>;
  static Graph rewrite(const Graph& graph, const Rule& rule);

  const Node& operator[](NodeId id) const { return graph_[id]; }
  const std::vector<NodeId>& users(NodeId id) const { return users_[id]; }
  size_t user_count(NodeId id) const { return users_[id].size(); }
  /// What has become of a node in the new graph.
  Value now(NodeId id) const { return {*builder_, moved_[id]}; }

  /// The node's reducer, if it is a Reduce.
  std::optional<Reducer> reducer_of(NodeId id) const;
  ReducedTiles tiling_of(NodeId reduction) const;
  /// The same tiles of the operand, if the source is a view that only adds and drops axes of extent one.
  std::optional<ReducedTiles> through_view(const ReducedTiles& tiling) const;
  /// Tiles of tiles, where the source is itself a reduction.
  ReducedTiles through_reduction(const ReducedTiles& tiling) const;

  /// False only if the node is certainly the same all along this axis.
  bool varies(NodeId id, size_t axis) const { return varying_[id][axis]; }
  bool is_uniform_in_tiles(const ReducedTiles& tiling) const;
  /// Whether the node subtracts a mean that a Moments reduction found.
  bool centers(NodeId id) const;

 private:
  explicit Reductions(const Graph& graph);

  const Graph& graph_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<std::vector<bool>> varying_;
  std::vector<NodeId> moved_;
  Builder* builder_ = nullptr;
};

}  // namespace kw
