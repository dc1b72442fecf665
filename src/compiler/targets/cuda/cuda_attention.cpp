#include <algorithm>
#include <cmath>
#include <utility>

#include "compiler/anchors/attention/attention.h"
#include "compiler/host/python.h"
#include "compiler/targets/cuda/cuda_problem.h"
#include "compiler/targets/cuda/hopper.h"

namespace kw {

namespace {

constexpr int64_t kAligned = 8;
/// The template takes a hidden key to have no weight, which holds if no finite score is lower than its own.
constexpr double kLowestScores = -3.3e38;
constexpr double kMatrixShare = 0.6;

bool is_aligned_but_for(const Index& offset, int contiguous) {
  return offset.constant() % kAligned == 0 && offset.factor_of(contiguous) == 1 &&
         std::all_of(offset.terms().begin(), offset.terms().end(), [&](const Index::Term& term) {
           return !term.dividend &&
                  (term.variable == contiguous || (fixed(term.factor) > 0 && fixed(term.factor) % kAligned == 0));
         });
}

}  // namespace

std::vector<CudaSchedule> cuda_attention(const CudaJob& job) {
  const Graph& graph = job.graph;
  const Space& space = job.kernel.space;
  const std::optional<AttentionParts> found = find_attention(graph, space);
  if (!found || found->query_axis < 0 || !found->scale || !(*found->scale > 0) || !std::isfinite(*found->scale) ||
      !job.kernel.side_outputs.empty())
    return {};
  const AttentionParts parts = *found;
  if (parts.causality && parts.causality->hidden_score > kLowestScores) return {};
  const auto extent = [&space](int axis) { return axis < 0 ? 1 : fixed(space.axes[axis].extent); };
  const Node& root = graph[job.kernel.root];
  const int64_t head = extent(parts.depth_axis);
  if (byte_size(root.dtype) != 2 || head != extent(parts.column_axis) || (head != 64 && head != 128 && head != 256))
    return {};

  std::vector<Index> offsets;  // of q, k, v and the result
  for (const int operand : {parts.query, parts.key, parts.value}) {
    if (!space[operand].is_load || !space[operand].bounds.empty() ||
        (operand != parts.query && !space[operand].depends_on(parts.key_axis)))
      return {};
    offsets.push_back(flatten(space[operand].at, graph[space[operand].node].shape));
  }
  offsets.push_back(flatten(space.root_at, root.shape));
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (!is_aligned_but_for(offsets[i], i < 2 ? parts.depth_axis : parts.column_axis)) return {};
  }
  // Besides the queries there may be a batch, the keys' heads, and the query heads that share one of those.
  std::vector<int> shared;
  int sharing = -1;
  for (const int axis : space.tiled_axes()) {
    if (axis == parts.query_axis || axis == parts.column_axis) continue;
    if (!offsets[0].uses(axis) || offsets[1].uses(axis) != offsets[2].uses(axis)) return {};
    if (offsets[1].uses(axis)) {
      shared.push_back(axis);
    } else if (std::exchange(sharing, axis) >= 0) {
      return {};
    }
  }
  if (shared.size() > 2 || !space[space.root].is_computed()) return {};
  shared.resize(2, -1);
  const auto joins = [&](int axis) {
    return sharing < 0 || axis < 0 ||
           (offsets[0].factor_of(axis) == offsets[0].factor_of(sharing) * extent(sharing) &&
            offsets[3].factor_of(axis) == offsets[3].factor_of(sharing) * extent(sharing));
  };
  if (!joins(shared[1])) std::swap(shared[0], shared[1]);
  if (!joins(shared[1])) return {};
  const int batch = shared[0];
  const int key_head = shared[1];

  const auto write = [=](const std::string& name) {
    const int64_t heads = extent(key_head) * extent(sharing);
    const int query_head = sharing >= 0 ? sharing : key_head;
    const CudaLaunch launch =
        attention_launch(name, cuda_type(job.graph[job.kernel.root].dtype), static_cast<int>(head),
                         parts.causality.has_value(), extent(batch) * heads, extent(parts.query_axis), job.chip.cores);
    const auto strides = [&](size_t tensor, int along, int head_axis) {
      Shape found_strides;
      for (const int axis : {along, head_axis, batch})
        found_strides.push_back(axis < 0 ? kAligned : offsets[tensor].factor_of(axis));
      return found_strides;
    };
    const auto tensor = [&](int operand) { return job.names.tensors[job.kernel.space[operand].node]; };
    const Shape key_sizes{head, extent(parts.key_axis), extent(key_head), extent(batch)};
    CudaCall call{launch.kernel,
                  launch.blocks,
                  {tiles_argument(tensor(parts.query), 128, {head, extent(parts.query_axis), heads, extent(batch)},
                                  strides(0, parts.query_axis, query_head), offsets[0].constant()),
                   tiles_argument(tensor(parts.key), launch.tile_rows, key_sizes, strides(1, parts.key_axis, key_head),
                                  offsets[1].constant()),
                   tiles_argument(tensor(parts.value), launch.tile_rows, key_sizes,
                                  strides(2, parts.key_axis, key_head), offsets[2].constant()),
                   job.names.tensors[job.kernel.root], "None"}};
    for (const int64_t size : {extent(batch), heads, extent(parts.query_axis), extent(parts.key_axis), extent(sharing),
                               parts.causality.value_or(Causality{}).diagonal}) {
      call.arguments.push_back(std::to_string(size));
    }
    call.arguments.push_back(python_literal(parts.scale.value_or(1)));
    const Shape stored = strides(3, parts.query_axis, query_head);
    for (auto it = stored.rbegin(); it != stored.rend(); ++it) call.arguments.push_back(spelled(*it));
    return call;
  };
  const double flops = static_cast<double>(typical(space.points(space[parts.scores].uses))) *
                       static_cast<double>(head) * (parts.causality ? 2 : 4);
  return {{"cuda attention", flops / job.chip.half_flops / kMatrixShare, write}};
}

}  // namespace kw
