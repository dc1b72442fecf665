#include "compiler/compiler.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "compiler/decisions.h"
#include "compiler/host/forward.h"
#include "compiler/host/naming.h"

#include "compiler/lower/freezing.h"
#include "compiler/targets/targets.h"
#include "compiler/tile/launches.h"

namespace kw {

namespace {

/// Tile programs have no names in them, so equal ones on the same arguments are the same work.
std::string key_of(const Launches& all) {
  std::vector<tile::Buffer> arguments = all.inputs;
  arguments.insert(arguments.end(), all.outputs.begin(), all.outputs.end());
  const auto position = [&](const tile::Buffer& buffer) {
    const auto same = [&](const tile::Buffer& argument) { return argument.name == buffer.name; };
    return std::to_string(std::find_if(arguments.begin(), arguments.end(), same) - arguments.begin());
  };
  // CUDA C++ sees its tensors flat, but the step allocates its results in their shapes.
  const auto shape = [](const tile::Buffer& buffer) { return spelled(buffer.shape); };
  const std::string cuda =
      all.cuda ? all.cuda->kernel.source + join(all.cuda->arguments, ",") + join(all.outputs, ";", shape) : "";
  const std::string sizes = join_numbers(typical(sizes_of(all)));
  return digest(cuda + sizes + join(all.launches, "", [&](const Launch& launch) {
                  return tile::to_string(launch.program) + join(launch.program.buffers, ",", position);
                }));
}

/// A decided module with its names, and the implementations of each of its kernels.
class Planned : public Decided {
 public:
  Planned(SourceGraph given, const TargetMachine& machine, const Choices& choices)
      : Decided(decide_module(std::move(given), machine, choices)),
        target(machine),
        naming(name_plan(source, graph, plan)) {}

  std::string code(size_t kernel, const Launches& all) const {
    return target.step_code(all, naming.steps[kernel], naming.purposes[kernel]);
  }

  std::vector<Implementation> implementations(size_t kernel) const {
    return target.implementations(graph, plan.kernels[kernel], naming.names, naming.steps[kernel]);
  }

  /// A template's source has names in it, so its key comes from writing it under plain ones.
  std::string key(size_t position, const Launches& favourite) const {
    if (!favourite.cuda) return key_of(favourite);
    const Kernel& kernel = plan.kernels[position];
    Names plain{std::vector<std::string>(graph.size()), std::vector<std::string>(graph.size())};
    int count = 0;
    for (const std::vector<NodeId>& tensors : {tensors_read(graph, kernel), tensors_written(graph, kernel)}) {
      for (const NodeId tensor : tensors) plain.tensors[tensor] = fmt::format("tensor_{}", count++);
    }
    return key_of(target.implementations(graph, kernel, plain, "step")[0].launches(true));
  }

  const TargetMachine& target;
  Naming naming;
};

std::vector<Implementation>::const_iterator find_schedule(const std::vector<Implementation>& schedules,
                                                          const std::string& name) {
  return std::find_if(schedules.begin(), schedules.end(), [&](const Implementation& it) { return it.name == name; });
}

/// Lines of "subject: remark", in which the subjects of one remark share a line.
class Remarks {
 public:
  void add(const std::string& subject, const std::string& remark) {
    std::vector<std::string>& subjects = subjects_[remark];
    if (subjects.empty()) remarks_.push_back(remark);
    subjects.push_back(subject);
  }

  void append_to(std::vector<std::string>& lines) const {
    constexpr size_t kMostListed = 3;
    for (const std::string& remark : remarks_) {
      std::vector<std::string> subjects = subjects_.at(remark);
      const size_t rest = subjects.size() > kMostListed + 1 ? subjects.size() - kMostListed : 0;
      subjects.resize(subjects.size() - rest);
      lines.push_back(join(subjects, ", ") + (rest > 0 ? fmt::format(" and {} more: ", rest) : ": ") + remark);
    }
  }

 private:
  std::vector<std::string> remarks_;
  std::map<std::string, std::vector<std::string>> subjects_;
};

/// `functions` has, for each kernel, the name of the function that it shares with its repeats.
void explain(const Planned& planned, const std::vector<std::string>& functions, Compilation& result) {
  const SourceGraph& source = planned.source;
  for (const RunTimeSize& size : source.sizes)
    result.explanation.push_back(fmt::format("{}: a run-time size, {}", size.name, size.expression));
  Remarks decided;
  for (const Decision& decision : planned.decisions) {
    if (decision.name == kWholeModule && decision.chosen != kLibrary) continue;
    decided.add(decision.name, fmt::format("{} (of {})", decision.chosen, join(decision.options, ", ")));
  }
  decided.append_to(result.explanation);
  for (size_t kernel = 0; kernel < planned.plan.kernels.size(); ++kernel) {
    if (functions[kernel] != planned.naming.steps[kernel]) continue;
    const auto calls = std::count(functions.begin(), functions.end(), functions[kernel]);
    result.explanation.push_back(functions[kernel] + ": " + planned.naming.purposes[kernel] +
                                 (calls > 1 ? fmt::format(" It is called {} times.", calls) : ""));
    for (const Refused& refused : planned.plan.refused) {
      if (refused.reader != planned.plan.kernels[kernel].root) continue;
      const std::string tensor = planned.naming.names.tensors[tensors_of(planned.graph, refused.node)[0]];
      result.explanation.push_back(fmt::format("  does not fuse {}: {}", tensor, refused.reason));
    }
  }
  Remarks left;
  for (const Node& node : planned.graph.nodes) {
    const Library* library = node.as<Library>();
    if (library == nullptr) continue;
    ++result.launches;
    left.add(operator_name(source, node), fmt::format("left to {} as {}", planned.target.library(), library->name));
    if (std::count(result.library_calls.begin(), result.library_calls.end(), library->name) == 0) {
      result.library_calls.push_back(library->name);
    }
  }
  left.append_to(result.explanation);
}

Planned plan_module(const SourceGraph& captured, const TargetMachine& target, const Choices& choices) {
  if (!captured.sizes.empty() && !target.traits.has_run_time_sizes)
    throw UserError("run-time sizes need the triton target");
  const auto whole = choices.decisions.find(std::string(kWholeModule));
  const bool folds = captured.is_frozen && (whole == choices.decisions.end() || whole->second != kLibrary);
  return {folds ? with_folded_norms(captured) : captured, target, choices};
}

Compilation written(const Planned& planned, const Choices& choices) {
  const SourceGraph& source = planned.source;
  HostProgram host{source, planned.graph, planned.plan, planned.naming.names, {}, planned.is_replayed};
  Compilation result{.decisions = planned.decisions, .launches = static_cast<int>(planned.plan.kernels.size())};
  std::map<std::string, std::string> function_by_key;
  std::vector<std::string> functions;
  std::string code;
  for (size_t kernel = 0; kernel < planned.plan.kernels.size(); ++kernel) {
    const std::vector<Implementation> schedules = planned.implementations(kernel);
    Launches launches = schedules[0].launches(true);
    Step step{planned.naming.steps[kernel], planned.key(kernel, launches)};
    const auto [function, is_new] = function_by_key.try_emplace(step.key, step.name);
    functions.push_back(function->second);
    host.calls.push_back({function->second, sizes_of(launches)});
    if (!is_new) continue;
    const auto given = choices.schedules.find(step.key);
    auto chosen = given == choices.schedules.end() ? schedules.end() : find_schedule(schedules, given->second);
    if (chosen == schedules.end()) chosen = schedules.begin();
    if (chosen != schedules.begin()) launches = chosen->launches(true);
    code += planned.code(kernel, launches);
    for (const tile::Buffer& input : launches.inputs)
      step.arguments.push_back({input.name, typical(input.shape), input.dtype});
    step.sizes = typical(sizes_of(launches));
    if (step.arguments.empty() && planned.target.needs_device_argument()) step.arguments.push_back({"like", {0}});
    for (const Implementation& schedule : schedules) step.schedules.push_back(schedule.name);
    step.chosen = chosen->name;
    step.estimated_ms = chosen->estimated_seconds * 1e3;
    result.steps.push_back(std::move(step));
  }
  result.source = planned.target.module_file(host, code);
  for (size_t kernel = functions.size(); kernel-- > 0;) {
    const Space& space = planned.plan.kernels[kernel].space;
    const std::optional<Sides> sides = find_sides(planned.graph, space);
    const std::string next = result.uses.empty() ? "" : result.uses.back().decision;
    result.uses.push_back(
        {functions[kernel], sides ? operator_name(source, planned.graph[space[sides->instance].node]) : next});
  }
  explain(planned, functions, result);
  return result;
}

std::vector<std::string> step_files(const Planned& planned, std::string_view step,
                                    const std::vector<std::string>& schedules) {
  const std::vector<std::string>& steps = planned.naming.steps;
  const auto kernel = static_cast<size_t>(std::find(steps.begin(), steps.end(), step) - steps.begin());
  ensure(kernel < steps.size(), "a step is asked for by a name that compile gave it");
  const std::vector<Implementation> known = planned.implementations(kernel);
  std::vector<std::string> files;
  for (const std::string& name : schedules) {
    const auto schedule = find_schedule(known, name);
    ensure(schedule != known.end(), "a schedule is asked for by a name that compile gave it");
    const std::string code = planned.code(kernel, schedule->launches(false));
    files.push_back(planned.target.step_file(code));
  }
  return files;
}

}  // namespace

Compilation compile(const SourceGraph& source, const Chip& chip, const Choices& choices) {
  const std::unique_ptr<TargetMachine> target = target_machine(source, chip, choices);
  if (std::optional<Compilation> whole = target->compile_apart(source, choices)) return std::move(*whole);
  return written(plan_module(source, *target, choices), choices);
}

std::vector<std::string> step_sources(const SourceGraph& source, const Chip& chip, const Choices& choices,
                                      const std::vector<Step>& steps) {
  const std::unique_ptr<TargetMachine> target = target_machine(source, chip, choices);
  const Planned planned = plan_module(source, *target, choices);
  std::vector<std::string> files;
  for (const Step& step : steps) {
    for (std::string& file : step_files(planned, step.name, step.schedules)) files.push_back(std::move(file));
  }
  return files;
}

}  // namespace kw
