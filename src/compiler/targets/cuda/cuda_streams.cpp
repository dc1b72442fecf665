#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "compiler/targets/cuda/cuda_body.h"
#include "compiler/targets/cuda/cuda_problem.h"
#include "kernels/forms.h"

namespace kw {

namespace {

constexpr size_t kMostRowSchedules = 4;
constexpr int64_t kMostPacks = std::numeric_limits<int32_t>::max() - 1024;

/// As many as make 16 bytes of the kernel's largest tensors, and divide the result's last axis.
int lanes_of(const CudaJob& job) {
  const Node& root = job.graph[job.kernel.root];
  int bytes = byte_size(root.dtype);
  for (const NodeId tensor : tensors_read(job.graph, job.kernel)) {
    const Node& node = job.graph[tensor];
    if (fixed(element_count(node.shape)) >= fixed(element_count(root.shape)))
      bytes = std::min(bytes, byte_size(node.dtype));
  }
  return static_cast<int>(
      std::gcd<int64_t>(root.shape.empty() ? 1 : fixed(root.shape.back()), std::min(16 / bytes, 8)));
}

double streaming_seconds(const CudaJob& job) {
  double bytes = 0;
  for (const Traffic& access : traffic_of(job.graph, job.kernel, job.kernel.space)) bytes += access.bytes;
  return bytes / job.chip.memory_bytes_per_s;
}

}  // namespace

std::vector<CudaSchedule> cuda_rows(const CudaJob& job) {
  const Graph& graph = job.graph;
  const std::vector<int> reductions = computed<Reduce>(graph, job.kernel.space);
  const NodeId reduced = job.kernel.space[reductions[0]].node;
  const Reduce& reduce = *graph[reduced].as<Reduce>();
  const Shape& shape = graph[graph[reduced].operands[0]].shape;
  const Shape& root_shape = graph[job.kernel.root].shape;
  const int64_t rows = fixed(element_count(graph[reduced].shape));
  const int64_t columns = fixed(element_count(shape)) / rows;
  const std::map<Reducer, std::string> known{
      {Reducer::Sum, "kSum"}, {Reducer::Max, "kMax"}, {Reducer::Moments, "kMoments"}};
  if (reductions.size() > 1 || !known.contains(reduce.reducer) || graph[reduced].dtype != DType::Float32 ||
      fixed(element_count(root_shape)) != rows * columns ||
      element_count(std::span(shape).subspan(reduce.axes[0])) != columns || std::max(rows, 2 * columns) > kMostPacks) {
    return {};
  }
  const auto lanes = static_cast<int>(std::gcd<int64_t>(lanes_of(job), columns));
  CudaBody first(graph, job.kernel, job.names, lanes);
  const Index row = first.variable("row", rows);
  const Index pack = first.variable(fmt::format("quotient(column, {})", lanes), columns / lanes);
  const Index position = row * columns + pack * lanes + first.lane();
  CudaBody second = first;
  first.defer_side_outputs();
  first.collect(first.value(graph[reduced].operands[0], unflatten(position, shape)), "terms");
  second.give_summary(reduced, row, {pack, 1});
  second.follow(first);
  const Coordinates at = unflatten(position, root_shape);
  second.store(job.kernel.root, at, second.value(job.kernel.root, at));
  if (second.has_strayed()) return {};
  const CudaProblem problem(
      job, fmt::format(
               "  struct Held {{\n{}  }};\n\n"
               "  DEVICE Pack<float, {}> read(int row, int column, Held& held) const {{\n{}    return terms;\n  }}\n\n"
               "  DEVICE void write(int row, int column, const Held& held, Summary summary) const {{\n{}  }}\n",
               join(first.held(), "", [](const std::string& field) { return "    " + field + "\n"; }), lanes,
               first.text(), second.text()));
  std::vector<CudaSchedule> schedules;
  for (const RowForm& form : row_forms(known.at(reduce.reducer), rows, columns, lanes, job.chip.cores)) {
    if (schedules.size() == kMostRowSchedules) break;
    schedules.push_back(
        {"cuda " + form.name, streaming_seconds(job), [=](const std::string& name) {
           const std::string body = fmt::format("reduce_rows<Form>({}, {}, {});", problem.value, rows, columns);
           return CudaCall{kernel_of(name, form.instantiation, problem.declaration, problem.parameters, body),
                           form.blocks, problem.arguments};
         }});
  }
  return schedules;
}

std::vector<CudaSchedule> cuda_elementwise(const CudaJob& job) {
  const int lanes = lanes_of(job);
  const Shape& shape = job.graph[job.kernel.root].shape;
  const int64_t packs = fixed(element_count(shape)) / lanes;
  if (packs > kMostPacks) return {};
  std::vector<CudaSchedule> schedules;
  for (const int threads : {128, 512}) {
    schedules.push_back(
        {fmt::format("cuda lanes={} threads={}", lanes, threads), streaming_seconds(job), [=](const std::string& name) {
           CudaBody body(job.graph, job.kernel, job.names, lanes);
           const Coordinates at =
               unflatten(body.variable("pack", packs) * lanes + body.lane(), job.graph[job.kernel.root].shape);
           body.store(job.kernel.root, at, body.value(job.kernel.root, at));
           const CudaProblem problem(job, "\n  DEVICE void apply(int pack) const {\n" + body.text() + "  }\n");
           const std::string statement =
               fmt::format("if (const int pack = blockIdx.x * {} + threadIdx.x; pack < {}) {}.apply(pack);", threads,
                           packs, problem.value);
           return CudaCall{
               kernel_of(name, {"numbers.cuh", {}, threads}, problem.declaration, problem.parameters, statement),
               ceil_div(packs, threads), problem.arguments};
         }});
  }
  return schedules;
}

}  // namespace kw
