#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <nlohmann/json.hpp>

#include "app/command_line.h"
#include "app/output.h"
#include "app/session.h"
#include "bindings/bindings.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace nb = nanobind;

using NameAndText = std::pair<std::string, std::string>;
using Overrides = std::map<std::string, std::string>;

/// Arguments come as bytes, since a file's name need not be UTF-8.
int main_with_bytes(const std::string& python, const std::vector<nb::bytes>& arguments) {
  std::vector<std::string> words;
  words.reserve(arguments.size());
  for (const nb::bytes& argument : arguments) words.emplace_back(argument.c_str(), argument.size());
  const nb::gil_scoped_release released;
  return run_command_line(python, std::move(words));
}

std::string optimize(Session& session, const NameAndText& task, double budget_s, bool verbose) {
  OptimizeOptions options{.limits = {.budget_s = budget_s}};
  if (verbose) options.progress = print_progress;
  const Archived<Optimized> optimized = session.optimize({.source = {task.first, task.second}}, options);
  nlohmann::ordered_json json = optimized_json(optimized, /*explain=*/true);
  if (optimized.result.usable()) json["source"] = optimized.result.compilation->source;
  return json_line(json);
}

std::string judge(Session& session, const NameAndText& task, const NameAndText& candidate, const std::string& rules,
                  const std::string& precision, const Overrides& overrides, double timeout_s, bool allow_library,
                  bool profile, const std::string& chip, const std::string& entry_point, const std::string& author,
                  std::optional<int64_t> parent) {
  const Task whole{{task.first, task.second}, entry_point, overrides, precision_named(precision)};
  const JudgeOptions options{rules_named(rules), timeout_s, allow_library, profile, chip};
  if (!chip.empty()) chip_named(chip);
  return json_line(judged_json(session.judge(whole, {candidate.first, candidate.second}, options, {author, parent})));
}

}  // namespace

void bind_app(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("main", &main_with_bytes);
  module.def("read_source", [](const std::string& path) { return read_source(path).text; });
  nb::class_<Session>(module, "Session")
      .def("__init__", [](Session* self, const std::string& python,
                          bool use_gpu) { new (self) Session({.python = python, .no_gpu = !use_gpu}); })
      .def("optimize", &optimize, without_gil)
      .def("judge", &judge, nb::arg("task"), nb::arg("candidate"), nb::arg("rules"), nb::arg("precision"),
           nb::arg("overrides"), nb::arg("timeout_s"), nb::arg("allow_library"), nb::arg("profile"), nb::arg("chip"),
           nb::arg("entry_point"), nb::arg("author"), nb::arg("parent").none(), without_gil);
}

}  // namespace kw
