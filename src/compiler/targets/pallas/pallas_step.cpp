#include "compiler/targets/pallas/pallas_step.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "compiler/targets/pallas/mosaic/mosaic_kernel.h"
#include "compiler/targets/pallas/pallas_kernel.h"

namespace kw {

namespace {

constexpr size_t kLineWidth = 120;

std::string tuple_of(const std::vector<std::string>& items) {
  return "(" + join(items, ", ") + (items.size() == 1 ? ",)" : ")");
}

std::string keyword_list(const std::string& indent, const std::string& keyword, const std::vector<std::string>& items) {
  const std::string line = fmt::format("{}{}=[{}],\n", indent, keyword, join(items, ", "));
  if (line.size() <= kLineWidth) return line;
  return fmt::format("{0}{1}=[\n{0}    {2},\n{0}],\n", indent, keyword, join(items, ",\n    " + indent));
}

std::string spec_of(const BlockView& view) {
  if (view.block.empty()) return "pl.no_block_spec";
  std::vector<std::string> index;
  for (const Index& at : view.index) index.push_back(at.str([](int /*program*/) { return "program"; }));
  return block_spec(view.block, {"program"}, index);
}

/// Adds one kernel to `kernels`, and returns its call. `shapes` are those that the function's arrays have by now.
PallasCall launched(const Launch& launch, const std::string& name, std::map<std::string, FixedShape>& shapes,
                    std::string& kernels, const PallasDialect& dialect) {
  const tile::Program& program = launch.program;
  const BlockViews views = find_block_views(program);
  const std::set<size_t> stored = Sources(program).stored_buffers();
  Identifiers identifiers = pallas_identifiers(dialect.back_end);
  PallasCall call{name, {fixed(program.grid)}};
  std::vector<std::string> refs;
  std::vector<std::string> parameters;
  std::vector<std::string> aliases;
  for (size_t i = 0; i < program.buffers.size(); ++i) {
    const tile::Buffer& buffer = program.buffers[i];
    const BlockView& view = views.of_buffer[i];
    refs.push_back(identifiers.fresh(buffer.name + "_ref"));
    PallasArray array{buffer.name, view.shape, buffer.dtype, spec_of(view)};
    if (stored.contains(i)) call.results.push_back(array);
    const auto earlier = shapes.find(buffer.name);
    if (earlier == shapes.end()) continue;
    // A kernel that may leave an earlier kernel's result as it is takes that result's memory.
    if (stored.contains(i)) aliases.push_back(fmt::format("{}: {}", call.operands.size(), call.results.size() - 1));
    parameters.push_back(stored.contains(i) ? identifiers.fresh("_" + buffer.name) : refs.back());
    array.text = reshaped(buffer.name, earlier->second, view.shape);
    call.operands.push_back(array);
  }
  for (const size_t i : stored) parameters.push_back(refs[i]);
  for (const PallasArray& result : call.results) shapes[result.text] = result.shape;
  if (!aliases.empty()) call.settings.push_back("input_output_aliases={" + join(aliases, ", ") + "}");
  call.settings.push_back(
      fmt::format("compiler_params=plgpu.CompilerParams(num_warps={}, num_stages={})", program.warps, program.stages));
  kernels +=
      function_head(name, parameters, launch.purpose) + pallas_kernel_body(program, views, refs, identifiers, dialect);
  return call;
}

}  // namespace

std::string pallas_call_lines(const PallasCall& call, const PallasDialect& dialect) {
  std::vector<std::string> arguments = call.prefetched;
  std::vector<std::string> in_specs;
  for (const PallasArray& operand : call.operands) {
    arguments.push_back(operand.text);
    in_specs.push_back(operand.spec);
  }
  std::vector<std::string> names;
  std::vector<std::string> shapes;
  std::vector<std::string> out_specs;
  for (const PallasArray& result : call.results) {
    names.push_back(result.text);
    shapes.push_back(
        fmt::format("jax.ShapeDtypeStruct({}, {})", python_tuple(result.shape), dialect.type(result.dtype)));
    out_specs.push_back(result.spec);
  }
  const std::string indent(8, ' ');
  const std::string inner(call.prefetched.empty() ? 8 : 12, ' ');
  std::string grid = fmt::format("{}grid={},\n", inner, python_tuple(call.grid)) +
                     keyword_list(inner, "in_specs", in_specs) + keyword_list(inner, "out_specs", out_specs);
  for (const std::string& setting : call.grid_settings) grid += inner + setting + ",\n";
  if (!call.prefetched.empty()) {
    grid = fmt::format("{0}grid_spec=pltpu.PrefetchScalarGridSpec(\n{1}num_scalar_prefetch={2},\n{3}{0}),\n", indent,
                       inner, call.prefetched.size(), grid);
  }
  std::string text = fmt::format("    [{}] = pl.pallas_call(\n{}{},\n", join(names, ", "), indent, call.kernel) +
                     keyword_list(indent, "out_shape", shapes) + grid;
  for (const std::string& setting : call.settings) text += indent + setting + ",\n";
  return text + indent + "interpret=INTERPRET,\n" + call_lines("    ", ")", arguments);
}

std::string block_spec(const FixedShape& block, const std::vector<std::string>& parameters,
                       const std::vector<std::string>& index) {
  std::vector<std::string> sizes;
  for (const int64_t size : block) sizes.push_back(size == 0 ? "None" : std::to_string(size));
  return fmt::format("pl.BlockSpec({}, lambda {}: {})", tuple_of(sizes), join(parameters, ", "), tuple_of(index));
}

std::string function_head(const std::string& name, const std::vector<std::string>& parameters,
                          const std::string& purpose) {
  return "\n\n" + call_lines("", "def " + name, parameters, ":") +
         (purpose.empty() ? "" : "    \"\"\"" + purpose + "\"\"\"\n");
}

std::string reshaped(const std::string& array, const FixedShape& from, const FixedShape& to) {
  return from == to ? array : fmt::format("{}.reshape({})", array, to.empty() ? "()" : join_numbers(to));
}

std::string pallas_step_code(const Launches& launches, const std::string& name, const std::string& purpose,
                             const PallasDialect& dialect) {
  std::map<std::string, FixedShape> shapes;
  std::vector<std::string> parameters;
  for (const tile::Buffer& input : launches.inputs) {
    parameters.push_back(input.name);
    shapes[input.name] = fixed(input.shape);
  }
  std::string kernels;
  std::string host = function_head(name, parameters, purpose);
  for (const Launch& launch : launches.launches) {
    const std::string kernel = name + "_" + launch.role;
    host += dialect.back_end == PallasBackEnd::MosaicGpu
                ? mosaic::launch_lines(launch, kernel, shapes, kernels, dialect)
                : pallas_call_lines(launched(launch, kernel, shapes, kernels, dialect), dialect);
  }
  const auto result = [&](const tile::Buffer& it) { return reshaped(it.name, shapes.at(it.name), fixed(it.shape)); };
  return kernels + host + "    return " + join(launches.outputs, ", ", result) + "\n";
}

}  // namespace kw
