#include "compiler/targets/pallas/pallas_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "compiler/host/host_support.h"
#include "compiler/host/loops.h"
#include "compiler/host/printer.h"
#include "compiler/targets/pallas/pallas_step.h"

namespace kw {

namespace {

/// A view that no kernel makes: a reshape, or what a library call reads. {0} stands for its operand.
std::string alias_text(const Graph& graph, const Node& node, const PallasDialect& dialect) {
  const std::string shape = python_tuple(node.shape);
  if (element_count(node.shape) == 0) return fmt::format("jnp.zeros({}, {})", shape, dialect.type(node.dtype));
  const std::string operand = "{0}";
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

/// A jitted function that runs the plan.
host::Function jitted_forward(const HostPlan& planned, host::Scope& scope, const PallasDialect& dialect) {
  host::Function forward{.name = "forward", .parameters = scope.inputs, .decorator = "jax.jit"};
  for (const SourceInput& input : planned.source.inputs) {
    const SourceTensor& array = input.tensor;
    const std::string dtype = input.opaque_dtype.empty() ? dialect.type(array.dtype) : "jnp." + input.opaque_dtype;
    forward.body.push_back({host::CheckInput{input.expression, array.name, array.shape, dtype}});
  }
  const auto write_view = [&](const Node& view) { return alias_text(planned.graph, view, dialect); };
  for (host::Statement& statement : host::Work(planned, scope, false, write_view).launches())
    forward.body.push_back(std::move(statement));
  forward.body.back().operation = host::Return{planned.source.result};
  return forward;
}

/// The task's own method or function, with its checks, around `forward`.
host::Function interface(const SourceGraph& source, const host::Scope& scope, bool is_class) {
  host::Function function{.name = "pallas_kernel", .signature = source.parameters};
  if (is_class) function = {"__call__", "", {scope.module}, {}, "", source.parameters, source.base_class};
  for (const Guard& guard : source.guards) function.body.push_back({host::Expect{guard.expression, guard.literal}});
  std::vector<std::string> arguments;
  for (const SourceInput& input : source.inputs) arguments.push_back(input.expression);
  function.body.push_back({host::Return{.function = "forward", .arguments = arguments}});
  return function;
}

}  // namespace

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
  const std::string functions = pallas_functions(code, dialect) + code;
  return merged_imports(pallas_imports(functions, dialect)) + pallas_settings(functions, dialect) + functions;
}

std::string pallas_module_file(const HostPlan& planned, const std::string& code, const Chip& chip,
                               const PallasDialect& dialect) {
  const SourceGraph& source = planned.source;
  const bool is_class = source.jax && source.jax->is_class;
  const bool is_ours = pallas_identifiers(dialect.back_end).is_taken(source.base_class);
  host::Scope scope(planned);
  scope.program.functions = {interface(source, scope, is_class), jitted_forward(planned, scope, dialect)};
  host::roll_loops(scope.program);
  const host::Python module = host::to_python(scope.program);
  const CopiedPython support = host_support(module.names);
  const std::string text = (source.preamble.empty() ? "" : "\n\n") + source.preamble + module.code + code +
                           pallas_functions(code, dialect) + support.definitions +
                           (is_class || is_ours ? "" : fmt::format("\n\n{} = pallas_kernel\n", source.base_class));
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
