#include "compiler/fuse/sequels.h"

#include <algorithm>
#include <utility>

#include "compiler/anchors/attention/attention.h"
#include "compiler/fuse/timetable.h"
#include "compiler/space/sides.h"
#include "compiler/tile/schedule.h"

namespace kw {

namespace {

bool splits_its_root(const Graph& graph, const Kernel& kernel, const TargetMachine& target) {
  // A fallback would have to run the sequel again.
  const bool may_fall_back = kernel.exact_space || template_anchor(graph, kernel.space) != Anchor::Tiles ||
                             find_attention(graph, kernel.space);
  if (may_fall_back || !graph[kernel.space[kernel.space.root].node].is<Reduce>()) return false;
  const Schedule favourite = target.schedules(graph, kernel, kernel.space)[0];
  return std::ranges::any_of(favourite.tilings, [](const Tiling& it) { return it.group.is_reduced && it.parts() > 1; });
}

/// Whether the kernel is elementwise, and reads each of `results` only at the element that it writes.
bool follows_elementwise(const Graph& graph, const Kernel& kernel, const std::vector<NodeId>& results) {
  const Shape& shape = graph[kernel.root].shape;
  const auto fits = [&](const Instance& it) {
    const Node& node = graph[it.node];
    if (it.is_computed()) return (node.is<Map>() && !checks_index(node)) || node.is<Fill>() || node.is<Iota>();
    return !it.is_load || std::ranges::count(results, it.node) == 0 ||
           (it.bounds.empty() && element_count(node.shape) == element_count(shape) &&
            flatten(it.at, node.shape) == flatten(kernel.space.root_at, shape));
  };
  return kernel.side_outputs.empty() && std::ranges::all_of(kernel.space.instances, fits);
}

}  // namespace

Plan with_sequels(const Graph& graph, Plan plan, const TargetMachine& target) {
  Timetable timetable(graph, plan);
  std::set<NodeId> returned(graph.outputs.begin(), graph.outputs.end());
  for (const NodeId view : plan.returned_views) returned.insert(graph[view].operands[0]);
  std::map<NodeId, Kernel*> kernel_at;
  for (Kernel& kernel : plan.kernels) kernel_at[kernel.root] = &kernel;

  for (Kernel& kernel : plan.kernels) {
    if (kernel.root < 0 || plan.frozen[kernel.root]) continue;
    const std::vector<NodeId> results = tensors_of(graph, kernel.root);
    std::set<NodeId> readers;
    for (const NodeId tensor : results) {
      std::ranges::copy(timetable.readers(tensor), std::inserter(readers, readers.end()));
      if (returned.contains(tensor)) readers.insert(graph.size());
    }
    if (readers.size() != 1 || !kernel_at.contains(*readers.begin())) continue;
    Kernel& next = *kernel_at.at(*readers.begin());
    if (plan.frozen[next.root] || !follows_elementwise(graph, next, results) ||
        !timetable.allows(next, kernel.root, results) || !splits_its_root(graph, kernel, target))
      continue;
    timetable.move(next, kernel.root);
    kernel_at.erase(next.root);
    kernel.sequel = std::make_shared<const Kernel>(std::exchange(next, {}));
  }
  std::erase_if(plan.kernels, [](const Kernel& kernel) { return kernel.root < 0; });
  return plan;
}

}  // namespace kw
