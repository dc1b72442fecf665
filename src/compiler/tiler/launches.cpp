#include "compiler/tiler/launches.h"

#include <algorithm>

#include "compiler/anchors/attention/attention_loop.h"
#include "compiler/anchors/attention/hidden_values.h"
#include "compiler/anchors/attention/key_parts.h"
#include "compiler/anchors/contraction/contraction_schedules.h"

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

/// The program that merges a split reduction's partial states into the root's tensors.
tile::Program merging(const Graph& graph, NodeId root, Reducer reducer, const std::vector<tile::Buffer>& partials,
                      const Names& names, const std::vector<tile::Buffer>& misfits, const TargetMachine& target) {
  Graph small;
  Names small_names;
  const auto add = [&](Node node, const std::string& name) {
    small.nodes.push_back(std::move(node));
    small_names.tensors.push_back(name);
    small_names.values.emplace_back();
    return small.size() - 1;
  };
  Node merged{Reduce{reducer, {0}}, {}, partials[0].shape, graph[root].dtype};
  merged.shape[0] = 1;
  for (const tile::Buffer& partial : partials)
    merged.operands.push_back(add({Input{}, {}, partial.shape, partial.dtype}, partial.name));
  Kernel kernel{add(merged, names.tensors[root])};
  for (const NodeId tensor : tensors_of(graph, root)) {
    if (tensor != root)
      add({graph[tensor].operation, {kernel.root}, merged.shape, graph[tensor].dtype}, names.tensors[tensor]);
  }
  kernel.space = find_space(small, kernel.root, [](NodeId) { return true; });
  Schedule schedule = target.schedules(small, kernel, kernel.space)[0];
  if (target.traits.has_threads) spread_merge(schedule, target.chip);
  for (Tiling& tiling : schedule.tilings) {
    if (tiling.group.is_reduced) tiling.steps = ceil_div(tiling.group.extent, tiling.block);
  }
  return tile_kernel(small, kernel, kernel.space, schedule, small_names, misfits, target.chip).program;
}

/// The program that stores a graph's last node as `name`. Its first nodes are the `inputs`.
tile::Program last_node_of(const Graph& graph, const std::vector<tile::Buffer>& inputs, const std::string& name,
                           const TargetMachine& target) {
  Names names{std::vector<std::string>(graph.size()), std::vector<std::string>(graph.size())};
  for (size_t i = 0; i < inputs.size(); ++i) names.tensors[i] = inputs[i].name;
  names.tensors.back() = name;
  Kernel kernel{graph.size() - 1};
  kernel.space = find_space(graph, kernel.root, [&](NodeId id) { return graph[id].is<Input>(); });
  return tile_kernel(graph, kernel, kernel.space, target.schedules(graph, kernel, kernel.space)[0], names, {},
                     target.chip)
      .program;
}

tile::Buffer buffer_of(const Graph& graph, const Names& names, NodeId id) {
  return {names.tensors[id], graph[id].shape, graph[id].dtype};
}

class Launcher {
 public:
  Launcher(const Graph& graph, const Kernel& kernel, const Names& names, const TargetMachine& target)
      : graph_(graph), kernel_(kernel), names_(names), target_(target) {
    for (const NodeId tensor : tensors_read(graph, kernel)) all.inputs.push_back(buffer_of(graph, names, tensor));
    for (const NodeId tensor : tensors_written(graph, kernel)) all.outputs.push_back(buffer_of(graph, names, tensor));
    for (const NodeId tensor : tensors_written(graph, kernel)) {
      if (graph[tensor].is<Slot>()) all.placed[names.tensors[tensor]] = names.tensors[graph[tensor].operands[1]];
    }
  }

  void add(const Space& space, const Schedule& how, const std::vector<tile::Buffer>& misfits) {
    const bool is_exact = !misfits.empty();
    TiledKernel tiled = tile_kernel(graph_, kernel_, space, how, names_, misfits, target_.chip);
    for (tile::Buffer& partial : tiled.partials) {
      for (tile::Buffer& used : tiled.program.buffers) {
        if (is_exact && used.name == partial.name) used.name += "_exact";
      }
      if (is_exact) partial.name += "_exact";
      all.scratch.push_back(partial);
    }
    all.launches.push_back(
        {is_exact ? "exact" : "kernel",
         is_exact ? "Does the work again from the original operands, only if the first kernel could not take them."
                  : "",
         std::move(tiled.program)});
    if (how.key_parts == 1) return add_merge(space, tiled.partials, misfits);
    const Graph small = merged_key_parts(graph_[space[space.root].node], tiled.partials);
    all.launches.push_back({"merge", "Merges the parts of the keys.",
                            last_node_of(small, tiled.partials, names_.tensors[kernel_.root], target_)});
  }

  void add_merge(const Space& space, const std::vector<tile::Buffer>& partials,
                 const std::vector<tile::Buffer>& misfits) {
    if (partials.empty()) return;
    // The kernel's root may be a view of the reduction.
    const Reducer reducer = graph_[space[space.root].node].as<Reduce>()->reducer;
    all.launches.push_back({misfits.empty() ? "merge" : "exact_merge", "Merges the programs' partial results.",
                            merging(graph_, kernel_.root, reducer, partials, names_, misfits, target_)});
  }

  void add_watch(const Schedule& how) {
    const Watch watch = attention_ ? watch_for(graph_, kernel_.space, *attention_, how) : Watch::Nothing;
    if (!attention_ || watch == Watch::Nothing) return;
    Watching found = watching(graph_, kernel_, *attention_, watch, names_, target_.chip);
    all.launches.push_back(
        {"watch", "Looks for values that are not finite, which even a hidden key spreads.", std::move(found.program)});
    all.scratch.push_back(watched_.emplace_back(found.misfits));
  }

  void add_fallback() {
    std::vector<tile::Buffer> misfits = watched_;
    for (const NodeId misfit : misfits_of(graph_, kernel_)) misfits.push_back(buffer_of(graph_, names_, misfit));
    if (all.cuda && all.cuda->misfits) misfits.push_back(*all.cuda->misfits);
    const Space& space = kernel_.exact_space ? *kernel_.exact_space : kernel_.space;
    if (misfits.empty()) return;
    Schedule schedule = attention_ ? attention_fallback(graph_, kernel_, *attention_, target_.chip)
                                   : fallback_schedule(graph_, kernel_, space, target_.chip);
    schedule.is_fallback = true;
    add(space, schedule, misfits);
  }

  Launches all;

 private:
  const Graph& graph_;
  const Kernel& kernel_;
  const Names& names_;
  const TargetMachine& target_;
  std::optional<AttentionParts> attention_ = find_attention(graph_, kernel_.space);
  std::vector<tile::Buffer> watched_;
};

}  // namespace

std::vector<Extent> sizes_of(const Launches& all) {
  std::vector<Extent> names = all.cuda ? all.cuda->sizes : std::vector<Extent>{};
  for (const Launch& launch : all.launches) {
    add_size_names(launch.program.grid, names);
    for (const Extent name : tile::sizes_of(launch.program)) add_size_names(name, names);
  }
  for (const std::vector<tile::Buffer>* buffers : {&all.inputs, &all.outputs, &all.scratch}) {
    for (const tile::Buffer& buffer : *buffers) add_size_names(element_count(buffer.shape), names);
  }
  return names;
}

Launches launches_of(const Graph& graph, const Kernel& kernel, const Schedule& schedule, const Names& names,
                     const TargetMachine& target, bool with_fallback) {
  Launcher launcher(graph, kernel, names, target);
  launcher.add(kernel.space, schedule, {});
  launcher.add_watch(schedule);
  if (with_fallback) launcher.add_fallback();
  return std::move(launcher.all);
}

Launches launches_of(const Graph& graph, const Kernel& kernel, CudaCall call, const Names& names,
                     const TargetMachine& target, bool with_fallback) {
  Launcher launcher(graph, kernel, names, target);
  if (call.misfits) launcher.all.scratch.push_back(*call.misfits);
  launcher.all.scratch.insert(launcher.all.scratch.end(), call.partials.begin(), call.partials.end());
  launcher.add_merge(kernel.space, call.partials, {});
  launcher.all.cuda = std::move(call);
  if (with_fallback) launcher.add_fallback();
  return std::move(launcher.all);
}

Launches launches_of(const Graph& graph, const Kernel& kernel, tile::Program program, const Names& names,
                     const TargetMachine& target) {
  Launcher launcher(graph, kernel, names, target);
  launcher.all.launches.push_back({"kernel", "", std::move(program)});
  return std::move(launcher.all);
}

}  // namespace kw
