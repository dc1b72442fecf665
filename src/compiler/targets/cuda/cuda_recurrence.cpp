#include <fmt/core.h>

#include "compiler/targets/cuda/cuda_problem.h"
#include "compiler/targets/cuda/hopper.h"

namespace kw {

std::vector<CudaSchedule> cuda_recurrence(const CudaJob& job) {
  const Node& node = job.graph[job.kernel.root];
  std::vector<std::string> parameters;
  std::vector<std::string> arguments;
  for (const char* role : {"gates", "weights", "first", "extra"}) {
    const NodeId operand = node.operands[std::min(parameters.size(), node.operands.size() - 1)];
    parameters.push_back(fmt::format("const {}* {}", cuda_type(job.graph[operand].dtype), role));
    arguments.push_back(job.names.tensors[operand]);
  }
  parameters.emplace_back("float* states");
  arguments.push_back(job.names.tensors[job.kernel.root]);
  const std::string body = fmt::format("recur<Form>(gates, weights, first, extra, states, {}, {});",
                                       fixed(node.shape[1]), fixed(node.shape[2]));
  std::vector<CudaSchedule> schedules;
  for (const RecurrenceForm& form : recurrence_forms(job.graph, job.kernel.root, job.chip)) {
    schedules.push_back(
        {"cuda " + form.name, form.seconds, [=](const std::string& name) {
           return CudaCall{kernel_of(name, form.instantiation, "", parameters, body), form.blocks, arguments};
         }});
  }
  return schedules;
}

}  // namespace kw
