#include "compiler/targets/cuda/sm90/recurrence.h"

#include <fmt/core.h>

#include "compiler/targets/cuda/cuda_ops.h"
#include "compiler/targets/cuda/templates.h"

namespace kw::sm90 {

namespace {

constexpr int64_t kLongest = int64_t{1} << 26;

int64_t directions_of(const Graph& graph, const Node& node) {
  return fixed(node.shape[3]) / fixed(graph[node.operands[1]].shape[1]);
}

}  // namespace

std::vector<RecurrenceForm> recurrence_forms(const Graph& graph, NodeId recurrence, const Chip& chip) {
  constexpr std::array kCells{"kTanh", "kRelu", "kGru", "kLstm"};
  const Node& node = graph[recurrence];
  const Recur& recur = *node.as<Recur>();
  const FixedShape shape = typical(node.shape);
  if (node.dtype != DType::Float32 || std::max(shape[1], shape[2]) >= kLongest) return {};
  const int64_t directions = directions_of(graph, node);
  return recurrence_forms({kCells.at(static_cast<size_t>(recur.cell)), recur.gates(), shape[3] / directions, directions,
                           shape[2], shape[1]},
                          chip.cores);
}

std::vector<CudaSchedule> recurrence_schedules(const CudaJob& job) {
  const Node& node = job.graph[job.kernel.root];
  CudaCall call;
  std::vector<std::string> parameters;
  for (const char* role : {"gates", "weights", "first", "extra"}) {
    const NodeId operand = node.operands[std::min(parameters.size(), node.operands.size() - 1)];
    parameters.push_back(fmt::format("const {}* {}", cuda_type(job.graph[operand].dtype), role));
    call.arguments.push_back(job.names.tensors[operand]);
  }
  parameters.insert(parameters.end(), {"float* states", "int steps", "int batch"});
  call.arguments.insert(call.arguments.end(),
                        {job.names.tensors[job.kernel.root], spelled(node.shape[1]), spelled(node.shape[2])});
  std::vector<CudaSchedule> schedules;
  for (const RecurrenceForm& form : recurrence_forms(job.graph, job.kernel.root, job.chip)) {
    call.blocks = tiles_in(node.shape[2], form.rows) * directions_of(job.graph, node) * form.instantiation.cluster;
    schedules.push_back({"cuda " + form.name, form.seconds, [=](const std::string& name) {
                           CudaCall named = call;
                           named.kernel = kernel_of(name, form.instantiation, "", parameters,
                                                    "recur<Form>(gates, weights, first, extra, states, steps, batch);");
                           return named;
                         }});
  }
  return schedules;
}

}  // namespace kw::sm90
