#include "compiler/fuse/riders.h"

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/anchors/attention/attention.h"
#include "compiler/ir/value.h"
#include "compiler/space/sides.h"

namespace kw {

namespace {

/// A shorter plan is better left as it reads best.
constexpr size_t kFewestKernels = 9;
constexpr size_t kMostRiders = 5;
/// A rider may have this many elements whatever its host.
constexpr int64_t kSmallRider = 4096;
constexpr int64_t kLargestRider = int64_t{1} << 20;
/// A host is sought among this many kernels on either side.
constexpr int kFurthestHost = 12;

Extent all_points(const Kernel& kernel) { return kernel.space.points(kernel.space.tiled_axes()); }

int64_t points_of(const Kernel& kernel) { return typical(all_points(kernel)); }

bool may_ride(const Graph& graph, const Kernel& kernel) {
  const auto is_elementwise = [&](const Instance& it) {
    return !it.is_computed() || (it.own_axes.empty() && !runs_alone(graph[it.node]) &&
                                 (!graph[it.node].is<Slot>() || overwrites(graph, it.node)));
  };
  return points_of(kernel) <= kLargestRider && kernel.riders.empty() &&
         std::all_of(kernel.space.instances.begin(), kernel.space.instances.end(), is_elementwise);
}

bool may_host(const Graph& graph, const Kernel& host, const Kernel& rider) {
  const auto asserts = [&](const Instance& it) { return it.is_computed() && checks_index(graph[it.node]); };
  const auto has_assertion = [&](const Kernel& kernel) {
    return std::any_of(kernel.space.instances.begin(), kernel.space.instances.end(), asserts);
  };
  if (has_assertion(rider) && !computed<Contract>(graph, host.space).empty()) return false;
  // It must not grow where its host does not.
  if (!is_multiple(all_points(host), all_points(rider).run_time_part())) return false;
  // A contraction has few programs for its size, and little of each one's time to spare.
  const int64_t room = computed<Contract>(graph, host.space).empty() ? points_of(host) * 4 : points_of(host) / 2;
  return host.riders.size() < kMostRiders && points_of(rider) <= std::max(kSmallRider, room) &&
         !runs_alone(graph[host.root]) && !graph[host.root].is<Sort>() &&
         template_anchor(graph, host.space) == Anchor::Tiles && !find_attention(graph, host.space);
}

/// When the host program makes each tensor and first reads it, by the node whose statement does so.
class Timetable {
 public:
  Timetable(const Graph& graph, const Plan& plan)
      : aliases_(plan.aliases), graph_(graph), made_(graph.size()), readers_(graph.size()) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      made_[id] = graph[id].is<Input>() ? -1 : id;
      if ((!plan.aliases.contains(id) && !graph[id].is<Library>()) || plan.returned_views.contains(id)) continue;
      for (const NodeId operand : graph[id].operands) {
        if (!overwrites(graph, operand)) readers_[operand].insert(id);
        if (graph[id].is<Library>()) accesses_[memory_of(operand)].insert({id, false});
      }
    }
    for (const Kernel& kernel : plan.kernels) move(kernel, kernel.root);
  }

  /// Whether the kernel could run as part of that statement instead.
  bool allows(const Kernel& kernel, NodeId statement) const {
    const std::vector<NodeId> read = tensors_read(graph_, kernel);
    const std::vector<NodeId> written = tensors_written(graph_, kernel);
    return std::all_of(read.begin(), read.end(),
                       [&](NodeId it) { return made_[it] < statement && !passes_a_write(kernel, it, statement); }) &&
           std::all_of(written.begin(), written.end(),
                       [&](NodeId it) { return readers_[it].empty() || statement < *readers_[it].begin(); });
  }

  void move(const Kernel& kernel, NodeId statement) {
    for (const NodeId tensor : tensors_written(graph_, kernel)) made_[tensor] = statement;
    for (const NodeId tensor : tensors_read(graph_, kernel)) {
      readers_[tensor].erase(kernel.root);
      readers_[tensor].insert(statement);
    }
    for (const NodeId tensor : tensors_read(graph_, kernel)) {
      std::multiset<Use>& all = accesses_[memory_of(tensor)];
      if (statement != kernel.root) all.erase(all.find({kernel.root, writes(kernel, tensor)}));
      all.insert({statement, writes(kernel, tensor)});
    }
  }

 private:
  /// A statement that reads some memory, and whether it overwrites it too.
  using Use = std::pair<NodeId, bool>;

  NodeId memory_of(NodeId tensor) const {
    while (aliases_.contains(tensor) && !graph_[tensor].operands.empty()) tensor = graph_[tensor].operands[0];
    return tensor;
  }

  bool writes(const Kernel& kernel, NodeId tensor) const {
    return overwrites(graph_, kernel.root) && graph_[kernel.root].operands[1] == tensor;
  }

  /// Whether the move would reorder two uses of the tensor's memory, or join them, of which one is a write.
  bool passes_a_write(const Kernel& kernel, NodeId tensor, NodeId statement) const {
    const std::multiset<Use>& all = accesses_.at(memory_of(tensor));
    return std::any_of(all.begin(), all.end(), [&](const Use& use) {
      const bool is_passed =
          std::min(kernel.root, statement) <= use.first && use.first <= std::max(kernel.root, statement);
      return is_passed && use.first != kernel.root && (use.second || writes(kernel, tensor));
    });
  }

  const std::set<NodeId>& aliases_;
  std::map<NodeId, std::multiset<Use>> accesses_;  ///< by memory
  const Graph& graph_;
  std::vector<NodeId> made_;
  std::vector<std::set<NodeId>> readers_;
};

}  // namespace

Plan with_riders(const Graph& graph, Plan plan) {
  const std::vector<bool>& frozen = plan.frozen;
  std::vector<Kernel>& kernels = plan.kernels;
  if (kernels.size() < kFewestKernels) return plan;
  Timetable timetable(graph, plan);
  // The largest go first, as a host can no longer ride.
  std::vector<int> order = axis_range(0, static_cast<int>(kernels.size()));
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return points_of(kernels[a]) > points_of(kernels[b]); });
  // Small kernels join each other only if no other will have them.
  const auto place = [&](int i, bool any_host) {
    if (kernels[i].root < 0 || frozen[kernels[i].root] || !may_ride(graph, kernels[i])) return;
    for (int turn = 1; turn <= 2 * kFurthestHost; ++turn) {
      const int j = turn % 2 == 1 ? i + (turn + 1) / 2 : i - turn / 2;
      if (j < 0 || j >= std::ssize(kernels) || kernels[j].root < 0 || frozen[kernels[j].root]) continue;
      Kernel& host = kernels[j];
      if (!any_host && points_of(host) <= kSmallRider && may_ride(graph, host)) continue;
      if (!may_host(graph, host, kernels[i]) || !timetable.allows(kernels[i], host.root)) continue;
      timetable.move(kernels[i], host.root);
      host.riders.push_back(std::exchange(kernels[i], {}));
      return;
    }
  };
  for (const bool any_host : {false, true}) {
    for (const int i : order) place(i, any_host);
  }
  std::erase_if(kernels, [](const Kernel& kernel) { return kernel.root < 0; });
  return plan;
}

}  // namespace kw
