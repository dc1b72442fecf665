#include "compiler/targets/cuda/cuda.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "base/words.h"
#include "compiler/targets/cuda/cuda_body.h"
#include "compiler/targets/cuda/cuda_problem.h"
#include "compiler/targets/cuda/hopper.h"

namespace kw {

namespace {

bool has_cuda(const std::string& code) { return code.find(" = CudaKernel(") != std::string::npos; }

bool pairs_elements(const Graph& graph, const Kernel& kernel) {
  std::set<NodeId> seen;
  return std::any_of(kernel.space.instances.begin(), kernel.space.instances.end(), [&](const Instance& it) {
    return it.is_load && fixed(element_count(graph[it.node].shape)) >= fixed(element_count(graph[kernel.root].shape)) &&
           !seen.insert(it.node).second;
  });
}

bool mentions(const std::string& code, const std::string& word) {
  for (size_t at = code.find(word); at != std::string::npos; at = code.find(word, at + 1)) {
    if (!is_in_word(code[at - 1])) return true;
  }
  return false;
}

}  // namespace

CudaProblem::CudaProblem(const CudaJob& job, const std::string& members) : declaration("struct Problem {\n") {
  std::vector<std::string> pointers;
  const auto add = [&](NodeId tensor, std::string_view qualifier) {
    const std::string pointer = CudaBody::pointer(job.names, tensor);
    if (!mentions(members, pointer)) return;
    const std::string type = fmt::format("{}{}*", qualifier, cuda_type(job.graph[tensor].dtype));
    declaration += fmt::format("  {} {};\n", type, pointer);
    parameters.push_back(type + " __restrict__ " + pointer);
    arguments.push_back(job.names.tensors[tensor]);
    pointers.push_back(pointer);
  };
  const NodeId run = job.graph[job.kernel.root].is<Slot>() ? job.graph[job.kernel.root].operands[1] : -1;
  for (const NodeId tensor : tensors_read(job.graph, job.kernel)) add(tensor, tensor == run ? "" : "const ");
  for (const NodeId tensor : tensors_written(job.graph, job.kernel)) add(tensor, "");
  declaration += members + "};\n";
  value = "Problem{" + join(pointers, ", ") + "}";
}

std::string tiles_argument(const std::string& tensor, int64_t rows, const Shape& sizes, const Shape& strides,
                           int64_t start) {
  return fmt::format("CudaTiles({}, {}, {}, {}{})", tensor, rows, python_tuple(sizes), python_tuple(strides),
                     start == 0 ? "" : ", " + std::to_string(start));
}

void spread(const Space& space, const std::vector<int>& axes, const Index& position, Coordinates& point) {
  Shape extents;
  for (const int axis : axes) extents.push_back(fixed(space.axes[axis].extent));
  const Coordinates each = unflatten(position, extents);
  for (size_t i = 0; i < axes.size(); ++i) point[axes[i]] = each[i];
}

std::vector<CudaSchedule> cuda_schedules(const Graph& graph, const Kernel& kernel, const Names& names, const Chip& chip,
                                         bool wants_all) {
  if (!kernel.riders.empty() || overwrites(graph, kernel.root)) return {};
  const CudaJob job{graph, kernel, names, chip};
  if (graph[kernel.root].is<Recur>()) return cuda_recurrence(job);
  const Anchor anchor = template_anchor(graph, kernel.space);
  if (anchor == Anchor::MatmulTemplate) return cuda_matmul(job);
  if (anchor == Anchor::ConvolutionTemplate) return cuda_convolution(job);
  if (!computed<Contract>(graph, kernel.space).empty()) return cuda_attention(job);
  if (!computed<Scan>(graph, kernel.space).empty()) return {};
  if (!computed<Reduce>(graph, kernel.space).empty()) return cuda_rows(job);
  return wants_all || pairs_elements(graph, kernel) ? cuda_elementwise(job) : std::vector<CudaSchedule>{};
}

std::string cuda_definition(const CudaKernel& kernel) {
  return fmt::format("{0} = CudaKernel(\"{0}\", {1}, {2}, CUDA_HEADERS, r\"\"\"\n{3}\"\"\")\n", kernel.name,
                     kernel.threads, kernel.shared_bytes, kernel.source);
}

std::string cuda_imports(const std::string& code) {
  if (!has_cuda(code)) return "";
  const std::string_view text = launcher_text();
  const size_t start = text.find("\nimport ") + 1;
  std::string imports(text.substr(start, text.find("\n\n\n") + 1 - start));
  constexpr std::string_view kAlwaysThere = "\nimport torch\n";
  return imports.erase(imports.find(kAlwaysThere), kAlwaysThere.size());
}

std::string cuda_support(const std::string& code) {
  if (!has_cuda(code)) return "";
  return std::string(launcher_text().substr(launcher_text().find("\n\n\n") + 1)) +
         "\n\nCUDA_HEADERS = {}  # filled in at the end of the file\n";
}

std::string cuda_headers(const std::string& code) {
  if (!has_cuda(code)) return "";
  std::string text = "\n";
  for (const auto& [name, header] : headers_of(code))
    text += fmt::format("\nCUDA_HEADERS[\"{}\"] = r\"\"\"\n{}\"\"\"\n", name, header);
  return text;
}

}  // namespace kw
