#include "compiler/fuse/riders.h"

#include <algorithm>
#include <utility>

#include "compiler/anchors/attention/attention.h"
#include "compiler/fuse/timetable.h"
#include "compiler/ir/value.h"
#include "compiler/space/sides.h"

namespace kw {

namespace {

/// A shorter plan is better left as it reads best, but for small kernels that can stay out of its heavy ones.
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

/// Whether a rider could cost it more than a launch, in registers or by ruling out a template.
bool is_sensitive(const Graph& graph, const Kernel& host) {
  return !computed<Contract>(graph, host.space).empty() ||
         (!computed<Reduce>(graph, host.space).empty() && points_of(host) > kLargestRider);
}

}  // namespace

Plan with_riders(const Graph& graph, Plan plan) {
  const std::vector<bool>& frozen = plan.frozen;
  std::vector<Kernel>& kernels = plan.kernels;
  const bool is_short = kernels.size() < kFewestKernels;
  Timetable timetable(graph, plan);
  // The largest go first, as a host can no longer ride.
  std::vector<int> order = axis_range(0, static_cast<int>(kernels.size()));
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return points_of(kernels[a]) > points_of(kernels[b]); });
  // Small kernels join each other only if no other will have them.
  const auto place = [&](int i, bool any_host) {
    if (kernels[i].root < 0 || frozen[kernels[i].root] || !may_ride(graph, kernels[i])) return;
    if (is_short && points_of(kernels[i]) > kSmallRider) return;
    for (int turn = 1; turn <= 2 * kFurthestHost; ++turn) {
      const int j = turn % 2 == 1 ? i + (turn + 1) / 2 : i - turn / 2;
      if (j < 0 || j >= std::ssize(kernels) || kernels[j].root < 0 || frozen[kernels[j].root]) continue;
      Kernel& host = kernels[j];
      if (is_short && (is_sensitive(graph, host) || points_of(host) < points_of(kernels[i]))) continue;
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
