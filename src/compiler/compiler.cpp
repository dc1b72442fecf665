#include "compiler/compiler.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "compiler/emit/host.h"
#include "compiler/emit/pallas_file.h"
#include "compiler/emit/pallas_step.h"
#include "compiler/lower/lower.h"
#include "compiler/pallas.h"
#include "compiler/plan/npu_schedules.h"
#include "compiler/plan/strategy.h"
#include "compiler/rewrite/rewrite.h"

namespace kw {

namespace {

constexpr std::string_view kLibrary = "library";

/// Tile programs have no names in them, so equal ones on the same arguments are the same work.
std::string key_of(const Launches& all) {
  std::vector<tile::Buffer> arguments = all.inputs;
  arguments.insert(arguments.end(), all.outputs.begin(), all.outputs.end());
  const auto position = [&](const tile::Buffer& buffer) {
    const auto same = [&](const tile::Buffer& argument) { return argument.name == buffer.name; };
    return std::to_string(std::find_if(arguments.begin(), arguments.end(), same) - arguments.begin());
  };
  return digest(join(all.launches, "", [&](const Launch& launch) {
    return tile::to_string(launch.program) + join(launch.program.buffers, ",", position);
  }));
}

/// A module taken as far as its kernels, for one set of decisions.
class Planned {
 public:
  Planned(const SourceGraph& source, const Chip& chip, const Choices& choices) : chip_(chip), choices_(choices) {
    std::set<int> kept;
    if (decide(std::string(kWholeModule), {"kernels", std::string(kLibrary)}) == kLibrary) {
      for (size_t i = 0; i < source.operators.size(); ++i) kept.insert(static_cast<int>(i));
      graph = lower(source, kept);
    } else {
      graph = rewrite(lower(source));
      const std::map<int, std::string> strategies = decide_strategies(source);
      if (chip.npu) kept = operators_beyond(*chip.npu, lower(source));
      for (const auto& [position, strategy] : strategies) {
        if (strategy == kLibrary) kept.insert(position);
      }
      if (!kept.empty()) graph = rewrite(lower(source, kept));
      graph = apply_strategies(graph, chip, strategies);
    }
    verify(graph);
    plan = fuse(graph, chip, [&](const Recomputable& choice) {
      std::vector<std::string> options{"store", "recompute"};
      if (choice.looks_cheaper) std::swap(options[0], options[1]);
      return decide(operator_name(source, graph[choice.node]) + ".output", options) == "recompute";
    });
    naming = name_plan(source, graph, plan);
    if (source.jax) pallas = dialect_of(source, chip);
  }

  Launches launches(size_t kernel, const Schedule& schedule, bool with_fallback) const {
    return launches_of(graph, plan.kernels[kernel], schedule, naming.names, chip_, with_fallback);
  }

  std::string code(size_t kernel, const Launches& all) const {
    if (pallas) return pallas_step_code(all, naming.steps[kernel], naming.purposes[kernel], *pallas);
    return step_code(all, naming.steps[kernel], naming.purposes[kernel], chip_);
  }

  std::vector<Schedule> schedules(size_t kernel) const {
    std::vector<Schedule> all = schedules_for(graph, plan.kernels[kernel], plan.kernels[kernel].space, chip_);
    for (Schedule& schedule : all) schedule.is_row_major |= pallas.has_value();
    return all;
  }

  Graph graph;
  Plan plan;
  Naming naming;
  std::vector<Decision> decisions;
  std::optional<PallasDialect> pallas;

 private:
  std::string decide(const std::string& name, const std::vector<std::string>& options) {
    const auto known =
        std::find_if(decisions.begin(), decisions.end(), [&](const Decision& it) { return it.name == name; });
    if (known != decisions.end()) return known->chosen;
    const auto given = choices_.decisions.find(name);
    const bool applies =
        given != choices_.decisions.end() && std::count(options.begin(), options.end(), given->second) > 0;
    return decisions.emplace_back(Decision{name, options, applies ? given->second : options[0]}).chosen;
  }

  std::map<int, std::string> decide_strategies(const SourceGraph& source) {
    std::map<int, std::string> strategies;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (!graph[id].is<Contract>()) continue;
      std::vector<std::string> options = strategies_for(graph, id, chip_);
      options.emplace_back(kLibrary);
      strategies[graph[id].source] = decide(operator_name(source, graph[id]), options);
    }
    return strategies;
  }

  const Chip& chip_;
  const Choices& choices_;
};

std::vector<Schedule>::const_iterator find_schedule(const std::vector<Schedule>& schedules, const std::string& name) {
  return std::find_if(schedules.begin(), schedules.end(), [&](const Schedule& it) { return to_string(it) == name; });
}

void explain(const SourceGraph& source, const Planned& planned, Compilation& result) {
  for (const Decision& decision : planned.decisions) {
    if (decision.name == kWholeModule && decision.chosen != kLibrary) continue;
    result.explanation.push_back(
        fmt::format("{}: {} (of {})", decision.name, decision.chosen, join(decision.options, ", ")));
  }
  for (size_t kernel = 0; kernel < planned.plan.kernels.size(); ++kernel) {
    result.explanation.push_back(planned.naming.steps[kernel] + ": " + planned.naming.purposes[kernel]);
    for (const Refused& refused : planned.plan.refused) {
      if (refused.reader != planned.plan.kernels[kernel].root) continue;
      const std::string tensor = planned.naming.names.tensors[tensors_of(planned.graph, refused.node)[0]];
      result.explanation.push_back(fmt::format("  does not fuse {}: {}", tensor, refused.reason));
    }
  }
  for (const Node& node : planned.graph.nodes) {
    const Library* library = node.as<Library>();
    if (library == nullptr) continue;
    result.explanation.push_back(fmt::format("{}: left to {} as {}", operator_name(source, node),
                                             source.jax ? "JAX" : "PyTorch", library->name));
    if (std::count(result.library_calls.begin(), result.library_calls.end(), library->name) == 0) {
      result.library_calls.push_back(library->name);
    }
  }
}

}  // namespace

Compilation compile(const SourceGraph& source, const Chip& chip, const Choices& choices) {
  check_framework(source, choices.target, chip);
  if (std::optional<Compilation> whole = compile_without_schedules(source, chip, choices)) return std::move(*whole);
  const Planned planned(source, chip, choices);
  Compilation result{.decisions = planned.decisions};
  std::map<std::string, std::string> function_by_key;
  std::vector<std::string> functions;
  std::string code;
  for (size_t kernel = 0; kernel < planned.plan.kernels.size(); ++kernel) {
    const std::vector<Schedule> schedules = planned.schedules(kernel);
    Launches launches = planned.launches(kernel, schedules[0], true);
    Step step{planned.naming.steps[kernel], key_of(launches)};
    const auto [function, is_new] = function_by_key.try_emplace(step.key, step.name);
    functions.push_back(function->second);
    if (!is_new) continue;
    const auto given = choices.schedules.find(step.key);
    auto chosen = given == choices.schedules.end() ? schedules.end() : find_schedule(schedules, given->second);
    if (chosen == schedules.end()) chosen = schedules.begin();
    if (chosen != schedules.begin()) launches = planned.launches(kernel, *chosen, true);
    code += planned.code(kernel, launches);
    for (const tile::Buffer& input : launches.inputs) step.arguments.push_back({input.name, input.shape, input.dtype});
    if (step.arguments.empty() && !source.jax) step.arguments.push_back({"like", {0}});
    for (const Schedule& schedule : schedules) step.schedules.push_back(to_string(schedule));
    step.chosen = to_string(*chosen);
    step.estimated_ms = chosen->estimated_seconds * 1e3;
    result.steps.push_back(std::move(step));
  }
  const auto write_file = source.jax ? pallas_module_file : module_file;
  result.source = write_file(source, planned.graph, planned.plan, planned.naming.names, functions, code, chip);
  explain(source, planned, result);
  return result;
}

std::vector<std::string> step_sources(const SourceGraph& source, const Chip& chip, const Choices& choices,
                                      std::string_view step, const std::vector<std::string>& schedules) {
  const Planned planned(source, chip, choices);
  const std::vector<std::string>& steps = planned.naming.steps;
  const auto kernel = static_cast<size_t>(std::find(steps.begin(), steps.end(), step) - steps.begin());
  ensure(kernel < steps.size(), "a step is asked for by a name that compile gave it");
  const std::vector<Schedule> known = planned.schedules(kernel);
  std::vector<std::string> files;
  for (const std::string& name : schedules) {
    const auto schedule = find_schedule(known, name);
    ensure(schedule != known.end(), "a schedule is asked for by a name that compile gave it");
    const std::string code = planned.code(kernel, planned.launches(kernel, *schedule, false));
    files.push_back(planned.pallas ? pallas_step_file(code, *planned.pallas) : step_file(code));
  }
  return files;
}

}  // namespace kw
