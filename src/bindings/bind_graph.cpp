#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "compiler/compiler.h"
#include "compiler/host/host_support.h"
#include "compiler/ir/evaluate.h"
#include "compiler/lower/lower.h"
#include "compiler/rewrite/rewrite.h"
#include "hardware/device.h"

namespace kw {

namespace {

Graph graph_of(const std::string& capture, bool rewritten) {
  Graph graph = lower(parse_source_graph(capture));
  verify(graph);
  if (rewritten) graph = rewrite(std::move(graph), /*has_float64=*/true);
  verify(graph);
  return graph;
}

using Chosen = std::map<std::string, std::string>;

nanobind::dict described(const Step& step) {
  nanobind::list arguments;
  for (const StepArgument& argument : step.arguments) {
    nanobind::dict type;
    type["shape"] = argument.shape;
    type["dtype"] = std::string(name_of(argument.dtype));
    arguments.append(type);
  }
  nanobind::dict result;
  result["name"] = step.name;
  result["key"] = step.key;
  result["schedule"] = step.chosen;
  result["arguments"] = arguments;
  result["sizes"] = step.sizes;
  return result;
}

nanobind::dict compile_capture(const std::string& capture, const Chip& chip, const Chosen& decisions,
                               const Chosen& schedules, const std::string& target) {
  const Compilation compilation =
      compile(parse_source_graph(capture), chip, {decisions, schedules, target_named(target), true});
  std::map<std::string, std::vector<std::string>> options;
  std::map<std::string, std::vector<std::string>> schedules_by_key;
  nanobind::list steps;
  for (const Decision& decision : compilation.decisions) options[decision.name] = decision.options;
  for (const Step& step : compilation.steps) {
    schedules_by_key[step.key] = step.schedules;
    steps.append(described(step));
  }
  nanobind::dict result;
  result["source"] = compilation.source;
  result["decisions"] = options;
  result["schedules"] = schedules_by_key;
  result["steps"] = steps;
  result["library_calls"] = compilation.library_calls;
  result["explanation"] = compilation.explanation;
  return result;
}

}  // namespace

void bind_graph(nanobind::module_& module) {
  using nanobind::arg;
  module.def("whole_operators", whole_operators);
  module.def("host_names", host_names);
  nanobind::class_<Chip>(module, "Chip")
      .def(
          "__init__", [](Chip* self, const std::string& name) { new (self) Chip(chip_named(name)); }, arg("name"))
      .def(
          "__init__",
          [](Chip* self, const std::string& name, int capability, int cores, int64_t shared_bytes, int64_t l2_bytes,
             double bytes_per_s) {
            new (self) Chip(chip_of(Gpu{name, capability, cores, shared_bytes, l2_bytes, bytes_per_s}));
          },
          arg("name"), arg("capability"), arg("cores"), arg("shared_bytes_per_block"), arg("l2_bytes"),
          arg("memory_bytes_per_s"))
      .def_rw("cores", &Chip::cores)
      .def_rw("memory_bytes_per_s", &Chip::memory_bytes_per_s)
      .def_rw("float32_flops", &Chip::float32_flops)
      .def_rw("tf32_flops", &Chip::tf32_flops)
      .def_rw("half_flops", &Chip::half_flops);
  module.def("compile_capture", compile_capture, arg("capture"), arg("chip"), arg("decisions"), arg("schedules"),
             arg("target") = "triton");
  module.def(
      "graph_text", [](const std::string& capture, bool rewritten) { return to_string(graph_of(capture, rewritten)); },
      arg("capture"), arg("rewritten") = true);
  module.def(
      "evaluate",
      [](const std::string& capture, const std::vector<Elements>& inputs, bool rewritten) {
        return evaluate(graph_of(capture, rewritten), inputs);
      },
      arg("capture"), arg("inputs"), arg("rewritten") = true);
}

}  // namespace kw
