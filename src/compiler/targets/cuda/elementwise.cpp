#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "compiler/targets/cuda/device_function.h"
#include "compiler/targets/cuda/templates.h"

namespace kw {

namespace {

constexpr int64_t kMostPacks = std::numeric_limits<int32_t>::max() - 1024;

}  // namespace

int streaming_lanes(const CudaJob& job, Extent along) {
  const Node& root = job.graph[job.kernel.root];
  int bytes = byte_size(root.dtype);
  for (const NodeId tensor : tensors_read(job.graph, job.kernel)) {
    const Node& node = job.graph[tensor];
    if (typical(element_count(node.shape)) >= typical(element_count(root.shape)))
      bytes = std::min(bytes, byte_size(node.dtype));
  }
  return static_cast<int>(std::gcd<int64_t>(along.factor(), std::min(16 / bytes, 8)));
}

double streaming_seconds(const CudaJob& job) {
  double bytes = 0;
  for (const Traffic& access : traffic_of(job.graph, job.kernel, job.kernel.space)) bytes += access.bytes;
  return bytes / job.chip.memory_bytes_per_s;
}

std::vector<CudaSchedule> cuda_elementwise(const CudaJob& job) {
  const Space& space = job.kernel.space;
  const Shape& shape = job.graph[job.kernel.root].shape;
  const int lanes = streaming_lanes(job, shape.empty() ? 1 : shape.back());
  const Extent packs = element_count(shape) / lanes;
  if (typical(packs) > kMostPacks) return {};
  std::vector<CudaSchedule> schedules;
  for (const int threads : {128, 512}) {
    schedules.push_back({fmt::format("cuda lanes={} threads={}", lanes, threads), streaming_seconds(job),
                         [=, &space](const std::string& name) {
                           DeviceFunction apply(job, space, {lanes});
                           apply.frame.bind(space.tiled_axes(), apply.parameter("pack", packs) * lanes + apply.lanes());
                           apply.store_root();
                           CudaProblem problem;
                           problem.define("void apply(int pack)", apply.effects(problem));
                           return problem.call(name, {"elementwise.cuh", {}, threads}, tiles_in(packs, threads),
                                               fmt::format("apply_to_packs<{}>", threads), {problem.number(packs)});
                         }});
  }
  return schedules;
}

}  // namespace kw
