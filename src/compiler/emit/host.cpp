#include "compiler/emit/host.h"

#include <fmt/args.h>
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"
#include "compiler/emit/cuda.h"
#include "compiler/emit/triton.h"
#include "compiler/emit/triton_ops.h"

namespace kw {

namespace {

constexpr std::string_view kChecked = R"(

def checked(name, tensor, shape, dtype):
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(
            f"these kernels were built for {name} of shape {shape} and {dtype}, "
            f"not {tuple(tensor.shape)} and {tensor.dtype}: compile them again"
        )
    return tensor
)";

constexpr std::string_view kInferenceOnly = R"(

class NoGradients(torch.autograd.Function):
    """Ties a result to its sources, so that a backward pass fails here instead of leaving them out."""

    @staticmethod
    def forward(context, result, *sources):
        return result.detach()

    @staticmethod
    def backward(context, gradient):
        raise RuntimeError("these kernels are for inference and compute no gradients")


def inference_only(forward):
    def call(self, *args, **kwargs):
        if not torch.is_grad_enabled():
            return forward(self, *args, **kwargs)
        with torch.no_grad():
            results = forward(self, *args, **kwargs)
        tree = torch.utils._pytree
        sources = tree.tree_leaves([args, kwargs, *self.parameters()])
        return tree.tree_map_only(torch.Tensor, lambda result: NoGradients.apply(result, *sources), results)

    return call
)";

/// Memory is given back early only where there is enough of it to matter.
constexpr int64_t kSmallestFreed = int64_t{1} << 20;

std::string torch_type(DType dtype) { return "torch." + std::string(name_of(dtype)); }

std::vector<std::string> names_of(const std::vector<tile::Buffer>& buffers) {
  std::vector<std::string> names;
  for (const tile::Buffer& buffer : buffers) names.push_back(buffer.name);
  return names;
}

/// Writes the body of `forward`.
class Forward {
 public:
  Forward(const SourceGraph& source, const Graph& graph, const Plan& plan, const Names& names)
      : source_(source), graph_(graph), plan_(plan), names_(names.tensors) {
    for (size_t i = 0; i < plan.kernels.size(); ++i) kernel_at_[plan.kernels[i].root] = i;
    for (NodeId id = 0; id < graph.size(); ++id) {
      for (const NodeId tensor : reads(id)) last_read_[tensor] = id;
    }
    for (const NodeId output : graph.outputs) last_read_.erase(output);
  }

  std::string write(const std::vector<std::string>& functions, const Chip& chip) && {
    for (const Guard& guard : source_.guards) {
      code_ += call_lines(indent_, "expect", {python_string(guard.expression), guard.expression, guard.literal});
    }
    line(source_.inputs.empty() ? "device = torch.get_default_device()"
                                : "device = " + source_.inputs[0].expression + ".device");
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (const Input* input = graph_[id].as<Input>()) write_input(id, source_.inputs[input->position]);
    }
    if (!plan_.kernels.empty()) {
      line(fmt::format(R"(with torch.{0}.device(device.index if device.type == "{0}" else -1):)",
                       chip.npu ? "npu" : "cuda"));
      indent_ += "    ";
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      write_node(id, functions);
      free_after(id);
    }
    write_results();
    return std::move(code_);
  }

 private:
  void line(const std::string& text) { code_ += indent_ + text + "\n"; }

  /// The tensors that the statement for a node reads.
  std::vector<NodeId> reads(NodeId id) const {
    if (const auto kernel = kernel_at_.find(id); kernel != kernel_at_.end())
      return tensors_read(graph_, plan_.kernels[kernel->second]);
    const bool is_alias = plan_.aliases.contains(id) && element_count(graph_[id].shape) > 0;
    return is_alias || graph_[owner_of(graph_, id)].is<Library>() ? graph_[id].operands : std::vector<NodeId>{};
  }

  void write_input(NodeId id, const SourceInput& input) {
    const SourceTensor& tensor = input.tensor;
    const std::string dtype = input.opaque_dtype.empty() ? torch_type(tensor.dtype) : "torch." + input.opaque_dtype;
    code_ += call_lines(indent_, names_[id] + " = checked",
                        {python_string(tensor.name), input.expression, python_tuple(tensor.shape), dtype});
  }

  std::string contiguous(NodeId tensor) const {
    const Node& owner = graph_[owner_of(graph_, tensor)];
    return names_[tensor] +
           (owner.is<Input>() || owner.is<Library>() || plan_.aliases.contains(tensor) ? ".contiguous()" : "");
  }

  std::string alias_text(const Node& node) const {
    const std::string shape = python_tuple(node.shape);
    if (element_count(node.shape) == 0)
      return fmt::format("torch.empty({}, dtype={}, device=device)", shape, torch_type(node.dtype));
    const NodeId operand = node.operands[0];
    const Index offset = flatten(node.as<View>()->access.coordinates, graph_[operand].shape);
    const bool takes_all = element_count(node.shape) == element_count(graph_[operand].shape);
    if (takes_all && offset == flatten(axes_of(node.shape), node.shape))
      return fmt::format("{}.reshape({})", names_[operand], shape);
    Shape strides;
    for (size_t axis = 0; axis < node.shape.size(); ++axis) strides.push_back(offset.factor_of(static_cast<int>(axis)));
    const std::string start = offset.constant() == 0 ? "" : fmt::format(".view(-1)[{}:]", offset.constant());
    return fmt::format("{}{}.as_strided({}, {})", contiguous(operand), start, shape, python_tuple(strides));
  }

  void write_node(NodeId id, const std::vector<std::string>& functions) {
    const Node& node = graph_[id];
    const auto name = [&](NodeId tensor) { return names_[tensor]; };
    if (const auto found = kernel_at_.find(id); found != kernel_at_.end()) {
      std::vector<std::string> arguments;
      for (const NodeId tensor : reads(id)) arguments.push_back(contiguous(tensor));
      if (arguments.empty()) arguments.emplace_back("torch.empty(0, device=device)");
      const std::string results = join(tensors_written(graph_, plan_.kernels[found->second]), ", ", name);
      code_ += call_lines(indent_, results + " = " + functions[found->second], arguments);
    } else if (plan_.aliases.contains(id)) {
      line(names_[id] + " = " + alias_text(node));
    } else if (const Library* library = node.as<Library>()) {
      std::vector<std::string> operands;
      for (const NodeId operand : node.operands) operands.push_back(names_[operand]);
      line(names_[id] + " = " + filled_in(library->call, operands));
    } else if (graph_[owner_of(graph_, id)].is<Library>()) {
      line(fmt::format("{} = {}[{}]", names_[id], names_[node.operands[0]], node.as<Part>()->position));
    }
  }

  void free_after(NodeId id) {
    std::set<std::string> freed;
    for (const NodeId tensor : reads(id)) {
      const auto last = last_read_.find(tensor);
      const Library* library = graph_[tensor].as<Library>();
      const bool is_large =
          element_count(graph_[tensor].shape) >= kSmallestFreed || (library != nullptr && library->returns_tuple);
      if (last != last_read_.end() && last->second == id && is_large && !graph_[tensor].is<Input>())
        freed.insert(names_[tensor]);
    }
    if (!freed.empty() && id + 1 < graph_.size()) line("del " + join(freed, ", "));
  }

  /// Results that would share memory with an input or with each other are copied, before any input is overwritten.
  void write_results() {
    const size_t result_count = graph_.outputs.size() - source_.updates.size();
    std::vector<std::string> values;
    std::set<NodeId> returned;
    Identifiers copies;
    for (const std::string& name : names_) copies.reserve(name);
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      NodeId memory = graph_.outputs[i];
      values.push_back(names_[memory]);
      while (plan_.aliases.contains(memory) && graph_[memory].is<View>()) memory = graph_[memory].operands[0];
      if (graph_[memory].is<Input>() || (i < result_count && !returned.insert(memory).second)) {
        const std::string copy = copies.fresh(values.back() + "_copy");
        line(copy + " = " + std::exchange(values.back(), copy) + ".clone()");
      }
    }
    for (size_t i = 0; i < source_.updates.size(); ++i) {
      line(fmt::format("{}.copy_({})", source_.inputs[source_.updates[i]].expression, values[result_count + i]));
    }
    line("return " + filled_in(source_.result, values));
  }

  const SourceGraph& source_;
  const Graph& graph_;
  const Plan& plan_;
  const std::vector<std::string>& names_;
  std::map<NodeId, size_t> kernel_at_;
  std::map<NodeId, NodeId> last_read_;
  std::string indent_ = "        ";
  std::string code_;
};

}  // namespace

std::string filled_in(const std::string& pattern, const std::vector<std::string>& values) {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  for (const std::string& value : values) arguments.push_back(value);
  arguments.push_back(fmt::arg("device", "device"));
  return fmt::vformat(pattern, arguments);
}

std::string step_code(const Launches& launches, const std::string& name, const std::string& purpose, const Chip& chip) {
  const std::vector<std::string> parameters =
      launches.inputs.empty() ? std::vector<std::string>{"like"} : names_of(launches.inputs);
  std::string kernels;
  std::string host = call_lines("", "def " + name, parameters, ":") + "    \"\"\"" + purpose + "\"\"\"\n";
  if (launches.cuda && !launches.inputs.empty())
    host += call_lines("    ", "[" + join(parameters, ", ") + "] = cuda_aligned", parameters);
  for (const std::vector<tile::Buffer>* buffers : {&launches.outputs, &launches.scratch}) {
    for (const tile::Buffer& buffer : *buffers) {
      host += call_lines("    ", buffer.name + " = " + parameters[0] + ".new_empty",
                         {python_tuple(buffer.shape), "dtype=" + torch_type(buffer.dtype)});
    }
  }
  if (launches.cuda) {
    kernels += "\n\n" + cuda_definition(launches.cuda->kernel);
    std::vector<std::string> arguments = launches.cuda->arguments;
    arguments.insert(arguments.begin(), std::to_string(launches.cuda->blocks));
    host += call_lines("    ", launches.cuda->kernel.name, arguments);
  }
  for (const auto& [role, about, program] : launches.launches) {
    kernels += "\n\n" + triton_kernel(program, name + "_" + role, about, chip);
    host += triton_launch(program, name + "_" + role, chip);
  }
  return kernels + "\n\n" + host + "    return " + join(names_of(launches.outputs), ", ") + "\n";
}

std::string step_file(const std::string& code) {
  const std::string functions = triton_functions(code) + code;
  return cuda_imports(code) + triton_imports(functions) + cuda_support(code) + functions;
}

std::string module_file(const SourceGraph& source, const Graph& graph, const Plan& plan, const Names& names,
                        const std::vector<std::string>& functions, const std::string& code, const Chip& chip) {
  std::string text = fmt::format("\"\"\"Kernels for {}, scheduled for the {} by Kernelwright.\"\"\"\n\n",
                                 source.base_class, chip.name);
  const std::string kernels = cuda_support(code) + triton_functions(code) + code;
  text +=
      cuda_imports(code) + triton_imports(kernels) + (chip.npu ? "import torch_npu  # registers the npu device\n" : "");
  text += source.preamble + kernels;
  if (!source.guards.empty()) text += kExpectFunction;
  text += kChecked;
  text += kInferenceOnly;
  text += fmt::format("\n\nclass {0}New({0}):\n    @inference_only\n    def forward(self{1}{2}):\n", source.base_class,
                      source.parameters.empty() ? "" : ", ", source.parameters);
  return text + Forward(source, graph, plan, names).write(functions, chip);
}

}  // namespace kw
