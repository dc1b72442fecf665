#include "compiler/targets/cuda/cuda.h"

#include <fmt/core.h>

#include <algorithm>

#include "compiler/space/sides.h"
#include "compiler/targets/cuda/templates.h"

namespace kw {

namespace {

bool pairs_elements(const Graph& graph, const Kernel& kernel) {
  std::set<NodeId> seen;
  return std::any_of(kernel.space.instances.begin(), kernel.space.instances.end(), [&](const Instance& it) {
    return it.is_load &&
           typical(element_count(graph[it.node].shape)) >= typical(element_count(graph[kernel.root].shape)) &&
           !seen.insert(it.node).second;
  });
}

}  // namespace

std::vector<CudaSchedule> cuda_schedules(const Graph& graph, const Kernel& kernel, const Names& names, const Chip& chip,
                                         bool wants_all) {
  if (!kernel.riders.empty() || overwrites(graph, kernel.root)) return {};
  const CudaJob job{graph, kernel, names, chip};
  if (graph[kernel.root].is<Recur>()) return sm90::recurrence_schedules(job);
  if (graph[kernel.root].is<Iterate>() || graph[kernel.root].is<Sort>()) return {};
  const Anchor anchor = template_anchor(graph, kernel.space);
  if (anchor == Anchor::MatmulTemplate) return sm90::matmul_schedules(job);
  if (anchor == Anchor::ConvolutionTemplate) return sm90::convolution_schedules(job);
  if (!computed<Contract>(graph, kernel.space).empty()) return sm90::attention_schedules(job);
  if (!computed<Scan>(graph, kernel.space).empty()) return {};
  if (!computed<Reduce>(graph, kernel.space).empty()) return sm90::row_schedules(job);
  return wants_all || pairs_elements(graph, kernel) ? cuda_elementwise(job) : std::vector<CudaSchedule>{};
}

std::string cuda_definition(const CudaKernel& kernel) {
  return fmt::format("{0} = CudaKernel(\"{0}\", {1}, {2}, CUDA_HEADERS, r\"\"\"\n{3}\"\"\")\n", kernel.name,
                     kernel.threads, kernel.shared_bytes, kernel.source);
}

CopiedPython cuda_support(const std::string& code) {
  static const Definitions table{
#include "cuda_definitions.inc"
  };
  return definitions_in(code, table);
}

std::string cuda_headers(const std::string& code) {
  std::string text;
  for (const auto& [name, header] : headers_of(code))
    text += fmt::format("\nCUDA_HEADERS[\"{}\"] = r\"\"\"\n{}\"\"\"\n", name, header);
  return text.empty() ? "" : "\n" + text;
}

}  // namespace kw
