#include "compiler/fuse/siblings.h"

#include <algorithm>
#include <optional>
#include <set>
#include <span>

#include "compiler/anchors/attention/attention.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/free_nodes.h"

namespace kw {

namespace {

/// Each has a tile of accumulators in registers, and a name in `Accumulator`.
constexpr size_t kMostJoined = 4;
/// Smaller results ride on other kernels.
constexpr int64_t kFewestTied = 4096;

/// Whether a node may be computed earlier than it stands, in the kernel of a sum.
bool is_light(const Graph& graph, const Node& node) {
  if (node.is<Part>()) return graph[node.operands[0]].is<Reduce>();
  return node.is<Input>() || node.is<Fill>() || node.is<Iota>() || node.is<Map>() || node.is<View>() ||
         node.is<Reduce>() || node.is<Gather>();
}

bool is_broadcast(const Graph& graph, const Node& node) {
  return node.is<View>() &&
         4 * typical(element_count(graph[node.operands[0]].shape)) <= typical(element_count(node.shape));
}

/// Of such a reduction over the batch, the counts of its terms before, along and after the axes that stay.
std::optional<Shape> batch_counts(const Graph& graph, const Node& node, Reducer reducer) {
  const Reduce* reduce = node.as<Reduce>();
  if (reduce == nullptr || reduce->reducer != reducer || reduce->thin != ThinPart::None || !is_float(node.dtype))
    return std::nullopt;
  const Shape& shape = graph[node.operands[0]].shape;
  Shape counts{1, 1, 1};
  size_t run = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    run += (node.shape[axis] == 1) == (run == 1) ? 1 : 0;
    if (run == counts.size()) return std::nullopt;
    counts[run] *= shape[axis];
  }
  return counts[0] != 1 && counts[1] != 1 ? std::optional(counts) : std::nullopt;
}

/// What follows from a batch's moments with one value for each channel, and is then applied to a larger tensor.
std::set<NodeId> applied_statistics(const Graph& graph) {
  std::set<NodeId> statistics;
  const auto count = [&](NodeId id) { return element_count(graph[id].shape); };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto continues = [&](NodeId operand) { return statistics.contains(operand) && count(operand) == count(id); };
    if (batch_counts(graph, graph[id], Reducer::Moments) || std::ranges::any_of(graph[id].operands, continues))
      statistics.insert(id);
  }
  std::set<NodeId> applied;
  for (NodeId id = graph.size(); id-- > 0;) {
    for (const NodeId operand : graph[id].operands) {
      if (statistics.contains(operand) && (!statistics.contains(id) || applied.contains(id))) applied.insert(operand);
    }
  }
  return applied;
}

/// The Maps that must be stored, as outputs or for contractions and the library, and that are large or `also`.
std::set<NodeId> stored_maps(const Graph& graph, const std::set<NodeId>& also) {
  std::vector<NodeId> needed = graph.outputs;
  for (const Node& node : graph.nodes) {
    const Contract* how = node.as<Contract>();
    if (node.is<Library>() || (how != nullptr && how->anchor <= Anchor::MatmulTemplate))
      needed.insert(needed.end(), node.operands.begin(), node.operands.end());
  }
  std::set<NodeId> found;
  for (NodeId id : needed) {
    if (is_reshape(graph, graph[id])) id = graph[id].operands[0];
    if (graph[id].is<Map>() && (typical(element_count(graph[id].shape)) >= kFewestTied || also.contains(id)))
      found.insert(id);
  }
  return found;
}

struct Group {
  NodeId after = -1;  ///< the last node that its members depend on and that is not light
  int depth = 0;      ///< the most sums over the batch on a way to one of them
  std::set<NodeId> read;
  Shape counts;  ///< of its sums
  std::vector<NodeId> sums;
  std::vector<NodeId> maps;
  /// It gets a kernel of its own. In the one that applies it, every program would store it to the same place.
  bool is_statistic = false;
};

/// The nodes as large as this one that it is computed from, short of passing one that is not light.
std::set<NodeId> large_sources(const Graph& graph, NodeId start) {
  const Extent count = element_count(graph[start].shape);
  std::set<NodeId> found;
  for (std::set<NodeId> waiting{start}; !waiting.empty();) {
    const NodeId id = waiting.extract(*waiting.rbegin()).value();
    const Node& node = graph[id];
    if (element_count(node.shape) != count || node.is<Fill>() || is_broadcast(graph, node)) continue;
    found.insert(id);
    if (is_light(graph, node)) waiting.insert(node.operands.begin(), node.operands.end());
  }
  return found;
}

std::vector<Group> groups_of(const Graph& graph) {
  const std::set<NodeId> statistics = applied_statistics(graph);
  const std::set<NodeId> stored = stored_maps(graph, statistics);
  const std::set<NodeId> scores = score_nodes(graph);
  std::vector<Group> groups;
  std::vector<NodeId> after(graph.size(), -1);
  std::vector<int> depth(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) {
      after[id] = std::max(after[id], after[operand]);
      depth[id] = std::max(depth[id], depth[operand]);
    }
    if (!is_light(graph, graph[id])) after[id] = id;
    const std::optional<Shape> counts = batch_counts(graph, graph[id], Reducer::Sum);
    if ((!counts && !stored.contains(id)) || scores.contains(id)) continue;
    std::set<NodeId> read = large_sources(graph, counts ? graph[id].operands[0] : id);
    auto group = std::ranges::find_if(groups, [&](const Group& it) {
      const bool has_room =
          !counts || it.sums.empty() ||
          (it.counts == *counts && it.sums.size() < kMostJoined && graph[it.sums[0]].dtype == graph[id].dtype);
      return it.after == after[id] && it.depth == depth[id] && has_room &&
             std::ranges::any_of(read, [&](NodeId source) { return it.read.contains(source); });
    });
    if (group == groups.end()) group = groups.insert(group, {after[id], depth[id]});
    group->read.merge(read);
    (counts ? group->sums : group->maps).push_back(id);
    group->is_statistic |= statistics.contains(id);
    if (!counts) continue;
    group->counts = *counts;
    ++depth[id];
  }
  std::erase_if(groups, [](const Group& it) { return it.sums.empty() && it.maps.size() < 2 && !it.is_statistic; });
  std::ranges::stable_sort(groups, {}, [](const Group& it) { return std::pair(it.after, it.depth); });
  return groups;
}

class Joiner {
 public:
  explicit Joiner(const Graph& graph) : graph_(graph), moved_(graph.size(), -1) {
    for (const Node& node : graph.nodes) {
      if (node.is<Contract>()) multiplied_.insert(node.operands.begin(), node.operands.end());
    }
  }

  Graph run() && {
    const std::vector<Group> groups = groups_of(graph_);
    if (groups.empty()) return graph_;
    auto next = groups.begin();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].is<Input>()) add(id);
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      // A tuple's parts follow it.
      for (; next != groups.end() && next->after < id && !graph_[id].is<Part>(); ++next)
        next->sums.empty() ? tie_maps(*next) : join_sums(*next);
      add(id);
    }
    std::vector<NodeId> outputs = graph_.outputs;
    for (NodeId& output : outputs) output = moved_[output];
    Graph joined = std::move(builder_).finish(std::move(outputs));
    for (Node& node : joined.nodes) {
      if (node.is<Copy>() && node.operands.size() > 1) node.operation = Map{Op::Cast};
    }
    return joined;
  }

 private:
  NodeId add(NodeId id) {
    if (moved_[id] >= 0) return moved_[id];
    Node node = graph_[id];
    // A reshape that a matmul reads is a tensor to the host, which must not come between the members of a group.
    if (node.is<Map>() && node.operands.size() == 1 && multiplied_.contains(node.operands[0]) &&
        is_reshape(graph_, graph_[node.operands[0]])) {
      const Shape shape = node.shape;
      node.operands = {add(graph_[node.operands[0]].operands[0])};
      node.shape = builder_[node.operands[0]].shape;
      builder_.set_source(node.source);
      return moved_[id] = builder_.reshape(builder_.add(std::move(node)), shape);
    }
    for (NodeId& operand : node.operands) operand = add(operand);
    builder_.set_source(node.source);
    return moved_[id] = builder_.add(std::move(node));
  }

  /// The node before any reshape, with its rows in the order of `frame`, if it has them in another.
  NodeId aligned(NodeId id, const Shape& frame) {
    if (is_reshape(builder_, builder_[id])) id = builder_[id].operands[0];
    const Shape shape = builder_[id].shape;
    if (shape.size() != 3 || frame != Shape{shape[1], shape[0], shape[2]} || frame == shape) return id;
    return builder_.permute(id, {1, 0, 2});
  }

  /// The shape that a group's work on several tensors has.
  Shape frame_of(NodeId member) const {
    while (graph_[member].operands.size() == 1) member = graph_[member].operands[0];
    return graph_[member].shape;
  }

  /// It is a Copy until the builder, which drops a cast that changes nothing, has finished.
  NodeId tied(NodeId value, std::span<const NodeId> others, const Shape& frame) {
    Node tie{Copy{}, {value}, builder_[value].shape, builder_[value].dtype, builder_[value].source};
    for (const NodeId other : others) tie.operands.push_back(builder_.reshape(aligned(add(other), frame), tie.shape));
    return others.empty() ? value : builder_.add(std::move(tie));
  }

  void tie_maps(const Group& group) {
    const std::span<const NodeId> maps = group.maps;
    for (const NodeId map : maps) add(map);
    NodeId& last = moved_[maps.back()];
    if (!builder_[last].is<Map>()) return;
    last = tied(last, maps.first(maps.size() - 1), graph_[maps.back()].shape);
    if (group.is_statistic) last = builder_.add({Copy{}, {last}, builder_[last].shape, builder_[last].dtype});
  }

  void join_sums(const Group& group) {
    const Node& first = graph_[group.sums[0]];
    // Rows may be summed in any order.
    Shape frame = frame_of(group.sums[0]);
    if (frame.empty() || frame.back() != group.counts[1] || group.counts[2] != 1) frame.clear();
    Node joint{Reduce{Reducer::Sum, {0, 2}}, {}, {1, group.counts[1], 1}, first.dtype, first.source};
    for (const NodeId sum : group.sums)
      joint.operands.push_back(builder_.reshape(aligned(add(graph_[sum].operands[0]), frame), group.counts));
    joint.operands[0] = tied(joint.operands[0], group.maps, frame);
    const NodeId tuple = builder_.add(joint);
    for (int i = 0; i < std::ssize(group.sums); ++i) {
      const Node& sum = graph_[group.sums[i]];
      builder_.set_source(sum.source);
      const NodeId part = group.sums.size() == 1 ? tuple : builder_.add({Part{i}, {tuple}, joint.shape, joint.dtype});
      moved_[group.sums[i]] = builder_.reshape(part, sum.shape);
    }
  }

  const Graph& graph_;
  Builder builder_;
  std::vector<NodeId> moved_;
  std::set<NodeId> multiplied_;
};

}  // namespace

Graph with_siblings_joined(const Graph& graph) { return Joiner(graph).run(); }

}  // namespace kw
