#include "compiler/targets/triton/triton_file.h"

#include <fmt/core.h>

#include "base/text.h"
#include "compiler/host/host_support.h"
#include "compiler/host/printer.h"
#include "compiler/targets/cuda/cuda.h"
#include "compiler/targets/triton/triton.h"
#include "compiler/targets/triton/triton_ops.h"

namespace kw {

namespace {

std::vector<std::string> names_of(const std::vector<tile::Buffer>& buffers) {
  std::vector<std::string> names;
  for (const tile::Buffer& buffer : buffers) names.push_back(buffer.name);
  return names;
}

std::string table_of(const SourceGraph& source) {
  std::string entries;
  for (const WatchedPart& part : source.built_for) entries += dict_lines("    ", part.path + ": ", part.settings, ",");
  return fmt::format("\n\n# What each part of the module was when the kernels were built.\n{} = {{{}}}\n",
                     host::kTableName, entries.empty() ? "'': {}" : "\n" + entries);
}

}  // namespace

std::string step_code(const Launches& launches, const std::string& name, const std::string& purpose, const Chip& chip) {
  const std::vector<std::string> parameters =
      launches.inputs.empty() ? std::vector<std::string>{"like"} : names_of(launches.inputs);
  std::string kernels;
  std::vector<std::string> all_parameters = parameters;
  for (const Extent size : sizes_of(launches)) all_parameters.push_back(spelled(size));
  std::string host = call_lines("", "def " + name, all_parameters, ":") + "    \"\"\"" + purpose + "\"\"\"\n";
  if (launches.cuda && !launches.inputs.empty())
    host += call_lines("    ", "[" + join(parameters, ", ") + "] = cuda_aligned", parameters);
  for (const std::vector<tile::Buffer>* buffers : {&launches.outputs, &launches.scratch}) {
    for (const tile::Buffer& buffer : *buffers) {
      if (launches.placed.contains(buffer.name)) continue;
      host += call_lines("    ", buffer.name + " = " + parameters[0] + ".new_empty",
                         {python_tuple(buffer.shape), "dtype=" + torch_type(buffer.dtype)});
    }
  }
  if (launches.cuda) {
    kernels += "\n\n" + cuda_definition(launches.cuda->kernel);
    std::vector<std::string> arguments = launches.cuda->arguments;
    arguments.insert(arguments.begin(), spelled(launches.cuda->blocks));
    host += call_lines("    ", launches.cuda->kernel.name, arguments);
  }
  for (const auto& [role, about, program] : launches.launches) {
    kernels += "\n\n" + triton_kernel(program, name + "_" + role, about, launches.origin, chip);
    host += triton_launch(program, name + "_" + role, chip);
  }
  const auto result = [&](const tile::Buffer& output) {
    return launches.placed.contains(output.name) ? launches.placed.at(output.name) : output.name;
  };
  return kernels + "\n\n" + host + "    return " + join(launches.outputs, ", ", result) + "\n";
}

std::string step_file(const std::string& code) {
  const std::string functions = triton_functions(code) + code;
  const CopiedPython cuda = cuda_support(code);
  return cuda.imports + triton_imports(functions) + cuda.definitions + functions + cuda_headers(code);
}

std::string module_file(const HostPlan& planned, const std::string& code, const TargetMachine& target) {
  const SourceGraph& source = planned.source;
  const Chip& chip = target.chip;
  const host::Program program = module_program(planned, target.traits);
  host::Python module = host::to_python(program);
  const CopiedPython cuda = cuda_support(module.code + code);
  const std::string kernels = cuda.definitions + code + triton_functions(code);
  const std::string imports = cuda.imports + triton_imports(kernels);
  const std::string own =
      (chip.npu ? "import torch_npu  # registers the npu device\n" : "") + source.preamble + module.code + kernels;
  module.names.insert(program.taken_names.begin(), program.taken_names.end());
  if (!source.is_lean) module.names.emplace("inference_only");
  const CopiedPython support = host_support(module.names);
  if (source.is_lean) return merged_imports(support.imports + imports) + own + support.definitions + cuda_headers(code);
  return fmt::format("\"\"\"Kernels for {}, scheduled for the {} by Kernelwright.\"\"\"\n\n", source.base_class,
                     chip.name) +
         merged_imports(imports) + own +
         (module.names.contains(std::string(host::kTableName)) ? table_of(source) : "") +
         "\n\n# The rest is the same in every file that needs it: the checks, and what makes a call cheap.\n\n" +
         merged_imports(support.imports) + support.definitions +
         fmt::format("\n\n{0}New.forward = inference_only({0}New.forward)\n", source.base_class) + cuda_headers(code);
}

}  // namespace kw
