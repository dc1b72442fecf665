#include "compiler/tiler/merges.h"

#include <algorithm>
#include <map>

namespace kw {

namespace {

/// A merge of few results waits for memory once in each step, so its tiles are narrow and take many parts at once.
void spread_merge(Schedule& schedule, const Chip& chip) {
  constexpr int64_t kTile = 2048;
  if (schedule.tilings.size() != 2 || !schedule.tilings[0].group.is_reduced) return;
  Tiling& parts = schedule.tilings[0];
  Tiling& results = schedule.tilings[1];
  if (results.parts() >= chip.cores) return;
  const int64_t all_parts = round_up_to_power_of_two(parts.group.extent);
  const int64_t wanted =
      std::max(ceil_div(results.group.extent, chip.cores), std::clamp<int64_t>(kTile / all_parts, 1, 8));
  results.block = std::min(round_up_to_power_of_two(wanted), results.block);
  parts.block = std::clamp<int64_t>(kTile / results.block, 1, all_parts);
  schedule.warps = static_cast<int>(std::clamp<int64_t>(parts.block * results.block / 128, 1, 8));
}

/// The graph of a merge alone.
struct Merge {
  NodeId add(Node node, std::string tensor, std::string value = "") {
    graph.nodes.push_back(std::move(node));
    names.tensors.push_back(std::move(tensor));
    names.values.push_back(std::move(value));
    return graph.size() - 1;
  }

  Graph graph;
  Names names;
};

/// Adds a sequel's nodes, and gives its root. `copies` starts with the nodes that stand for the merged tensors.
NodeId add_sequel(Merge& merge, const Graph& graph, const Kernel& sequel, const Names& names,
                  std::map<NodeId, NodeId> copies) {
  const std::vector<NodeId> read = tensors_read(graph, sequel);
  const auto is_computed = [&](NodeId id) {
    const Node& node = graph[id];
    return std::ranges::count(read, id) == 0 &&
           (node.is<Map>() || node.is<View>() || node.is<Fill>() || node.is<Iota>());
  };
  std::set<NodeId> needed;
  for (std::set<NodeId> waiting{sequel.root}; !waiting.empty();) {
    const NodeId id = waiting.extract(*waiting.rbegin()).value();
    if (copies.contains(id)) continue;
    needed.insert(id);
    if (is_computed(id)) waiting.insert(graph[id].operands.begin(), graph[id].operands.end());
  }
  for (const NodeId id : needed) {
    Node node = is_computed(id) ? graph[id] : Node{Input{}, {}, graph[id].shape, graph[id].dtype};
    for (NodeId& operand : node.operands) operand = copies.at(operand);
    copies[id] = merge.add(std::move(node), names.tensors[id], names.values[id]);
  }
  return copies.at(sequel.root);
}

}  // namespace

tile::Program merging(const Graph& graph, const Kernel& kernel, const Space& space,
                      const std::vector<tile::Buffer>& partials, const Names& names,
                      const std::vector<tile::Buffer>& misfits, const TargetMachine& target) {
  Merge merge;
  // The kernel's root may be a view of the reduction.
  const Reducer reducer = graph[space[space.root].node].as<Reduce>()->reducer;
  Node merged{Reduce{reducer, {0}}, {}, partials[0].shape, graph[kernel.root].dtype};
  merged.shape[0] = 1;
  for (const tile::Buffer& partial : partials)
    merged.operands.push_back(merge.add({Input{}, {}, partial.shape, partial.dtype}, partial.name));
  Kernel whole{merge.add(merged, names.tensors[kernel.root])};
  std::map<NodeId, NodeId> copies;
  for (const NodeId tensor : tensors_of(graph, kernel.root)) {
    const Node& node = graph[tensor];
    const NodeId result = tensor == kernel.root ? whole.root
                                                : merge.add({node.operation, {whole.root}, merged.shape, node.dtype},
                                                            names.tensors[tensor]);
    if (!kernel.sequel) continue;
    Coordinates at = axes_of(node.shape);
    at.insert(at.begin(), 0);
    copies[tensor] = merge.add({View{{at}}, {result}, node.shape, node.dtype}, names.tensors[tensor]);
  }
  if (kernel.sequel) whole.root = add_sequel(merge, graph, *kernel.sequel, names, copies);
  whole.space = find_space(merge.graph, whole.root, [&](NodeId id) { return merge.graph[id].is<Input>(); });
  Schedule schedule = target.schedules(merge.graph, whole, whole.space)[0];
  if (target.traits.has_threads) spread_merge(schedule, target.chip);
  for (Tiling& tiling : schedule.tilings) {
    if (tiling.group.is_reduced) tiling.steps = ceil_div(tiling.group.extent, tiling.block);
  }
  return tile_kernel(merge.graph, whole, whole.space, schedule, merge.names, misfits, target.chip).program;
}

}  // namespace kw
