#include "compiler/tiler/launches.h"

#include <algorithm>

#include "compiler/anchors/attention/attention_loop.h"
#include "compiler/anchors/attention/hidden_values.h"
#include "compiler/anchors/attention/key_parts.h"
#include "compiler/anchors/contraction/contraction_schedules.h"
#include "compiler/tiler/merges.h"

namespace kw {

namespace {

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
    if (partials.empty()) return add_sequel();
    all.launches.push_back({misfits.empty() ? "merge" : "exact_merge",
                            kernel_.sequel ? "Merges the programs' partial results, and goes on from them."
                                           : "Merges the programs' partial results.",
                            merging(graph_, kernel_, space, partials, names_, misfits, target_)});
  }

  /// Under a schedule that leaves nothing to merge, a sequel has a launch of its own.
  void add_sequel() {
    if (!kernel_.sequel) return;
    for (const NodeId tensor : tensors_passed(graph_, kernel_))
      all.scratch.push_back(buffer_of(graph_, names_, tensor));
    const Kernel& sequel = *kernel_.sequel;
    const Schedule how = target_.schedules(graph_, sequel, sequel.space)[0];
    all.launches.push_back({"sequel", "Goes on from the reduction's results.",
                            tile_kernel(graph_, sequel, sequel.space, how, names_, {}, target_.chip).program});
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
