#include "compiler/fuse/updates.h"

#include <algorithm>
#include <map>

#include "compiler/anchors/attention/attention.h"
#include "compiler/fuse/frozen.h"
#include "compiler/fuse/old_readers.h"
#include "compiler/rewrite/join_updates.h"
#include "compiler/rewrite/overlay.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

constexpr int64_t kMostOverlaidWrites = 32;
/// Overlays that make more tests than this in all take longer than the launches of their writes.
constexpr int64_t kMostOverlayTests = int64_t{1} << 24;
/// Smaller inputs are overwritten by a copy, which many can share.
constexpr int64_t kSmallestOverwritten = int64_t{1} << 16;

bool has_updates(const Graph& graph) {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [](const Node& node) { return node.is<Update>(); });
}

size_t first_new_value(const Graph& graph, const SourceGraph& source) {
  return graph.outputs.size() - source.updates.size();
}

bool is_input(const Node& node, int position) { return node.is<Input>() && node.as<Input>()->position == position; }

/// The updates that lead from an input to its own new value.
std::set<NodeId> updates_of_inputs(const Graph& graph, const SourceGraph& source) {
  std::set<NodeId> found;
  for (size_t i = 0; i < source.updates.size(); ++i) {
    std::set<NodeId> chain;
    NodeId id = graph.outputs[first_new_value(graph, source) + i];
    for (; graph[id].is<Update>(); id = graph[id].operands[1]) chain.insert(id);
    if (is_input(graph[id], source.updates[i])) found.merge(chain);
  }
  return found;
}

/// Appends an update of the whole of each large input that gets an elementwise result.
Graph with_whole_updates(Graph graph, const SourceGraph& source) {
  for (size_t i = 0; i < source.updates.size(); ++i) {
    NodeId& output = graph.outputs[first_new_value(graph, source) + i];
    const Node value = graph[output];
    const auto input = std::find_if(graph.nodes.begin(), graph.nodes.end(),
                                    [&](const Node& node) { return is_input(node, source.updates[i]); });
    if (input == graph.nodes.end() || !value.is<Map>() || typical(element_count(value.shape)) < kSmallestOverwritten)
      continue;
    const std::vector<NodeId> operands{output, static_cast<NodeId>(input - graph.nodes.begin())};
    output = graph.size();
    graph.nodes.push_back({Update{{axes_of(value.shape)}}, operands, value.shape, value.dtype, value.source});
  }
  return graph;
}

/// The same write, with its values' axes in the order that they have in the target, which a kernel's tiles follow.
Node in_target_order(Builder& builder, Node slot) {
  Region& region = std::get<Slot>(slot.operation).region;
  const Index offset = flatten(region.at, builder[slot.operands[1]].shape);
  std::vector<int> order = axis_range(0, static_cast<int>(slot.shape.size()));
  std::vector<int> moving = order;
  std::erase_if(moving, [&](int axis) { return !offset.uses(axis); });
  std::stable_sort(moving.begin(), moving.end(),
                   [&](int a, int b) { return stride_of(offset, a) > stride_of(offset, b); });
  auto next = moving.begin();
  for (int& axis : order) axis = offset.uses(axis) ? *next++ : axis;
  Coordinates point(order.size());
  for (size_t i = 0; i < order.size(); ++i)
    point[order[i]] = Index::variable(static_cast<int>(i), slot.shape[order[i]]);
  for (const Index& position : axes_of(region.extents, static_cast<int>(order.size()))) point.push_back(position);
  region.at = substitute(region.at, point);
  for (size_t i = 0; i < slot.operands.size(); ++i) {
    if (i != 1) slot.operands[i] = builder.permute(slot.operands[i], order);
  }
  slot.shape = builder[slot.operands[0]].shape;
  return slot;
}

class Placer {
 public:
  Placer(const Graph& given, const SourceGraph& source)
      : graph_(with_whole_updates(given, source)),
        first_whole_(given.size()),
        readers_(graph_),
        of_inputs_(updates_of_inputs(graph_, source)),
        scores_(score_nodes(graph_)),
        frozen_(perhaps_frozen_nodes(source, graph_)),
        moved_(graph_.size(), -1) {}

  Graph run() && {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (moved_[id] >= 0) continue;
      builder_.set_source(graph_[id].source);
      moved_[id] = graph_[id].is<Update>() ? place(id) : builder_.add(with_moved_operands(id));
    }
    std::vector<NodeId> outputs = graph_.outputs;
    for (NodeId& output : outputs) output = moved_[output];
    return std::move(builder_).finish(std::move(outputs));
  }

 private:
  NodeId copy_of(NodeId value) { return builder_.add({Copy{}, {value}, builder_[value].shape, builder_[value].dtype}); }

  /// A view that the library takes could be read at any time, so it is of a copy if its memory may be written.
  Node with_moved_operands(NodeId id) {
    Node node = graph_[id];
    const bool is_view = node.is<Library>() && node.as<Library>()->is_view;
    for (NodeId& operand : node.operands) {
      const bool is_exposed =
          is_view && readers_.is_target(graph_[operand].is<View>() ? graph_[operand].operands[0] : operand);
      operand = is_exposed ? copy_of(moved_[operand]) : moved_[operand];
    }
    return node;
  }

  bool may_overwrite_target(NodeId update) const {
    const NodeId id = graph_[update].operands[1];
    const Node& target = graph_[id];
    if (target.is<Update>())
      return !overwritten_.contains(id) && (of_inputs_.contains(update) || !of_inputs_.contains(id));
    const bool has_kernel = target.is<Map>() || target.is<Reduce>() || target.is<Scan>() || target.is<Gather>() ||
                            target.is<Contract>() || target.is<Guarded>();
    return of_inputs_.contains(update) || (has_kernel && !frozen_[id] && readers_.is_read_once(id));
  }

  /// Stores a node's value now. A view that repeats its operand is taken of a copy of that.
  void save(NodeId id) {
    const Node& node = graph_[id];
    if (moved_[id] < 0) moved_[id] = builder_.add(with_moved_operands(id));
    Node saved = builder_[moved_[id]];
    if (node.is<View>() && saved.is<View>() &&
        typical(element_count(node.shape)) > typical(element_count(builder_[saved.operands[0]].shape))) {
      saved.operands[0] = copy_of(saved.operands[0]);
      moved_[id] = builder_.add(std::move(saved));
    } else {
      moved_[id] = copy_of(moved_[id]);
    }
  }

  NodeId filled(Node slot) {
    const NodeId target = slot.operands[1];
    const NodeId written = builder_.add(in_target_order(builder_, std::move(slot)));
    return builder_.add({Filled{}, {target, written}, builder_[target].shape, builder_[target].dtype});
  }

  NodeId place(NodeId id) {
    const Node& update = graph_[id];
    NodeId target = moved_[update.operands[1]];
    bool is_in_place = may_overwrite_target(id);
    const std::set<NodeId> endangered = is_in_place ? readers_.endangered_by(id) : std::set<NodeId>();
    if (id >= first_whole_ && !endangered.empty()) return moved_[update.operands[0]];
    // Attention's scores cannot be stored.
    is_in_place &= std::none_of(endangered.begin(), endangered.end(), [&](NodeId it) { return scores_.contains(it); });
    if (is_in_place) {
      for (const NodeId node : endangered) save(node);
      readers_.note_write(id, endangered);
      overwritten_.insert(update.operands[1]);
    } else {
      const NodeId blank = builder_.add({Blank{-1 - id}, {}, update.shape, update.dtype});
      target = filled({Slot{{axes_of(update.shape)}}, {target, blank}, update.shape, update.dtype});
    }
    Node slot = with_moved_operands(id);
    slot.operation = Slot{update.as<Update>()->region};
    slot.operands[1] = target;
    slot.shape = graph_[update.operands[0]].shape;
    return filled(std::move(slot));
  }

  Graph graph_;
  NodeId first_whole_;  ///< an update from here on is made only if it needs no copy
  OldReaders readers_;
  std::set<NodeId> of_inputs_;
  std::set<NodeId> scores_;
  std::vector<bool> frozen_;
  std::set<NodeId> overwritten_;
  Builder builder_;
  std::vector<NodeId> moved_;  ///< what the nodes still to come read for each node
};

}  // namespace

Graph with_worthwhile_updates(const Graph& given, const SourceGraph& source, bool can_write) {
  if (!has_updates(given)) return given;
  const Graph graph = can_write ? join_updates(compose_updates(given)) : compose_updates(given);
  const std::set<NodeId> of_inputs = updates_of_inputs(graph, source);
  std::set<NodeId> kept = can_write ? of_inputs : std::set<NodeId>();
  // The tests of a run of updates add up, and one that is worth a write makes it so for the whole run.
  std::map<NodeId, int64_t> tests;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!graph[id].is<Update>()) continue;
    const std::optional<Extent> own = overlay_tests(graph, id);
    if (!own || !is_at_most(*own, kMostOverlaidWrites)) {
      kept.insert(id);
      continue;
    }
    const NodeId target = graph[id].operands[1];
    tests[id] = fixed(*own) + tests[target];
    const bool is_slow = tests[id] > (graph[id].operands.size() > 2 ? 1 : static_cast<int64_t>(kMostConcatenated)) &&
                         tests[id] * typical(element_count(graph[id].shape)) > kMostOverlayTests;
    if (!can_write || !(is_slow || (kept.contains(target) && !of_inputs.contains(target)))) continue;
    for (NodeId link = id; graph[link].is<Update>() && kept.insert(link).second;) link = graph[link].operands[1];
  }
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId old) {
    return node.is<Update>() && !kept.contains(old) ? overlay(builder, node).id() : builder.add(node);
  });
}

bool depends_on_order(const Graph& graph, const Node& write) {
  const Region& region = write.is<Update>() ? write.as<Update>()->region : write.as<Slot>()->region;
  const Node& values = graph[write.operands[0]];
  if (region.reducer ? !is_float(write.dtype) : values.is<Fill>()) return false;
  const Access place{region.at};
  for (int axis = 0; axis < std::ssize(values.shape); ++axis) {
    if (values.shape[axis] != 1 && !place.uses(axis)) return true;
  }
  return false;
}

Graph with_updates_in_place(const Graph& graph, const SourceGraph& source) {
  return has_updates(graph) || !source.updates.empty() ? Placer(graph, source).run() : graph;
}

}  // namespace kw
