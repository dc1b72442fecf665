#include "compiler/targets/pallas/pallas_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "compiler/host/host.h"
#include "compiler/host/host_support.h"
#include "compiler/targets/pallas/pallas_step.h"

namespace kw {

namespace {

constexpr std::string_view kChecked = R"(

def checked(name, array, shape, dtype):
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(
            f"these kernels were built for {name} of shape {shape} and {jnp.dtype(dtype)}, "
            f"not {array.shape} and {array.dtype}: compile them again"
        )
)";

/// A view that no kernel makes: a reshape, or what a library call reads.
std::string alias_text(const Graph& graph, const Node& node, const Names& names, const PallasDialect& dialect) {
  const std::string shape = python_tuple(node.shape);
  if (element_count(node.shape) == 0) return fmt::format("jnp.zeros({}, {})", shape, dialect.type(node.dtype));
  const std::string& operand = names.tensors[node.operands[0]];
  const Shape& from = graph[node.operands[0]].shape;
  const Coordinates& at = node.as<View>()->access.coordinates;
  const std::optional<Strided> access = as_strided(at, fixed(from));
  if (!access) {
    const auto iota = [&](int axis) { return fmt::format("lax.broadcasted_iota(jnp.int32, {}, {})", shape, axis); };
    return fmt::format("{}.reshape(-1)[{}]", operand, flatten(at, from).str(iota));
  }
  std::vector<int> variables = access->variables;
  std::sort(variables.begin(), variables.end());
  Shape read(node.shape.size(), 1);
  for (const int axis : variables) read[axis] = node.shape[axis];
  const std::string text = strided_text(operand, fixed(from), *access, variables, fixed(read));
  return read == node.shape ? text : fmt::format("jnp.broadcast_to({}, {})", text, shape);
}

std::string forward_text(const SourceGraph& source, const Graph& graph, const Plan& plan, const Names& names,
                         const std::vector<std::string>& functions, const PallasDialect& dialect) {
  const auto names_of = [&](const std::vector<NodeId>& tensors) {
    std::vector<std::string> found;
    for (const NodeId tensor : tensors) found.push_back(names.tensors[tensor]);
    return found;
  };
  std::vector<std::string> parameters;
  std::string text;
  for (const auto& [tensor, expression, opaque_dtype, role] : source.inputs) {
    parameters.push_back(tensor.name);
    const std::string dtype = opaque_dtype.empty() ? dialect.type(tensor.dtype) : "jnp." + opaque_dtype;
    text += call_lines("    ", "checked", {python_string(expression), tensor.name, python_tuple(tensor.shape), dtype});
  }
  size_t next = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const std::string start = "    " + names.tensors[id] + " = ";
    if (next < plan.kernels.size() && plan.kernels[next].root == id) {
      const std::string results = join(names_of(tensors_written(graph, plan.kernels[next])), ", ");
      text += call_lines("    ", results + " = " + functions[next], names_of(tensors_read(graph, plan.kernels[next])));
      ++next;
    } else if (plan.aliases.contains(id)) {
      text += start + alias_text(graph, node, names, dialect) + "\n";
    } else if (const Library* library = node.as<Library>()) {
      text += start + filled_in(library->call, names_of(node.operands)) + "\n";
    } else if (graph[owner_of(graph, id)].is<Library>()) {
      text += start + fmt::format("{}[{}]\n", names.tensors[node.operands[0]], node.as<Part>()->position);
    }
  }
  return "\n\n@jax.jit\n" + call_lines("", "def forward", parameters, ":") + text + "    return " +
         filled_in(source.result, names_of(graph.outputs)) + "\n";
}

/// The task's own class or function, with its checks, around `forward`.
std::string interface_text(const SourceGraph& source, bool is_class) {
  const std::string indent(is_class ? 8 : 4, ' ');
  std::string text = is_class ? fmt::format("\n\nclass {0}New({0}):\n    def __call__(self{1}{2}):\n",
                                            source.base_class, source.parameters.empty() ? "" : ", ", source.parameters)
                              : fmt::format("\n\ndef pallas_kernel({}):\n", source.parameters);
  for (const Guard& guard : source.guards) {
    text += call_lines(indent, "expect", {python_string(guard.expression), guard.expression, guard.literal});
  }
  std::vector<std::string> arguments;
  for (const SourceInput& input : source.inputs) arguments.push_back(input.expression);
  text += call_lines(indent, "return forward", arguments);
  return text + (is_class ? "" : fmt::format("\n\n{} = pallas_kernel\n", source.base_class));
}

}  // namespace

PallasDialect dialect_of(const SourceGraph& source, const Chip& chip) {
  return {chip.tpu.has_value(), source.jax && source.jax->has_64_bits};
}

std::string strided_text(const std::string& array, const FixedShape& shape, const Strided& access,
                         const std::vector<int>& variables, const FixedShape& result) {
  std::string text = array;
  FixedShape now = shape;
  if (!access.cuts.empty()) {
    std::vector<std::string> slices;
    for (const auto& [start, count, step] : access.cuts) {
      now[slices.size()] = count;
      slices.push_back(
          fmt::format("{}:{}{}", start, start + (count - 1) * step + 1, step > 1 ? fmt::format(":{}", step) : ""));
    }
    text += "[" + join(slices, ", ") + "]";
  }
  if (variables == access.variables) return reshaped(text, now, result);
  std::vector<int64_t> order;
  FixedShape moved;
  for (const int variable : variables) {
    order.push_back(std::find(access.variables.begin(), access.variables.end(), variable) - access.variables.begin());
    moved.push_back(access.extents[order.back()]);
  }
  return reshaped(fmt::format("{}.transpose({})", reshaped(text, now, access.extents), join_numbers(order)), moved,
                  result);
}

std::string pallas_step_file(const std::string& code, const PallasDialect& dialect) {
  const std::string functions = pallas_functions(code) + code;
  return pallas_imports(functions, dialect) + pallas_settings(functions, dialect) + functions;
}

std::string pallas_module_file(const SourceGraph& source, const Graph& graph, const Plan& plan, const Names& names,
                               const std::vector<std::string>& functions, const std::string& code, const Chip& chip) {
  const PallasDialect dialect = dialect_of(source, chip);
  std::string text = (source.preamble.empty() ? "" : "\n\n") + source.preamble + pallas_functions(code) + code;
  const HostSupport support = host_support(source.guards.empty() ? "" : "expect()");
  text += support.definitions;
  text += std::string(kChecked) + forward_text(source, graph, plan, names, functions, dialect);
  text += interface_text(source, source.jax && source.jax->is_class);
  return fmt::format("\"\"\"Pallas kernels for {}, scheduled for the {}{} by Kernelwright.\"\"\"\n\n{}{}",
                     source.base_class, chip.tpu ? "TPU " : "", chip.name,
                     merged_imports(support.imports + pallas_imports(text, dialect)),
                     pallas_settings(text, dialect) + text);
}

std::string unchanged_task_file(const SourceGraph& source) {
  const JaxInterface jax = source.jax.value_or(JaxInterface{});
  const std::string ending =
      jax.is_class ? fmt::format("class {0}New({0}):\n    \"\"\"Call it under jax.jit.\"\"\"\n", source.base_class)
                   : fmt::format("pallas_kernel = {}  # call it under jax.jit\n", source.base_class);
  return fmt::format("\"\"\"{}, which Kernelwright has left to JAX.\"\"\"\n\n{}\n\n{}", source.base_class,
                     jax.reference, ending);
}

}  // namespace kw
