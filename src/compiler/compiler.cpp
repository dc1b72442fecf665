#include "compiler/compiler.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "compiler/decisions.h"
#include "compiler/host/work.h"

#include "compiler/lower/freezing.h"
#include "compiler/targets/targets.h"
#include "compiler/tiler/overlap.h"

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
  // A result that goes into an argument is not allocated.
  const std::string sizes = join_numbers(typical(sizes_of(all))) + std::string(all.placed.size(), '@');
  return first_digest(cuda + sizes + join(all.launches, "", [&](const Launch& launch) {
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

  std::string code(const Step& step, const Launches& all) const {
    return target.step_code(all, step.name, naming.purposes[step.kernel]);
  }

  std::vector<Implementation> implementations(const Step& step) const {
    std::vector<Implementation> all = target.implementations(graph, plan.kernels[step.kernel], naming.names, step.name);
    for (Implementation& each : all) {
      if (!is_overlapped || plan.frozen[plan.kernels[step.kernel].root]) break;
      each.launches = [plain = each.launches, weights = settled_inputs(step.kernel)](bool with_fallback) {
        return overlapped(plain(with_fallback), weights);
      };
    }
    return all;
  }

  /// The weights that a kernel reads and none writes. The first of a call may follow one of the caller's that does, so
  /// it has none, and nor has any that could share its code.
  std::set<std::string> settled_inputs(size_t kernel) const {
    const auto shapes_read = [&](const Kernel& reader) {
      std::vector<Shape> shapes;
      for (const NodeId tensor : tensors_read(graph, reader)) shapes.push_back(graph[tensor].shape);
      return shapes;
    };
    const auto first = std::ranges::find_if(plan.kernels, [&](const Kernel& it) { return !plan.frozen[it.root]; });
    if (shapes_read(*first) == shapes_read(plan.kernels[kernel])) return {};
    std::set<std::string> names;
    for (const NodeId tensor : tensors_read(graph, plan.kernels[kernel])) {
      const Input* input = graph[tensor].as<Input>();
      if (input != nullptr && source.inputs[input->position].role == InputRole::Weight &&
          std::ranges::count(source.updates, input->position) == 0) {
        names.insert(naming.names.tensors[tensor]);
      }
    }
    return names;
  }

  /// A template's source has names in it, so its key comes from writing it under plain ones.
  std::string key(size_t position, const Launches& favourite) const {
    if (!favourite.cuda) return key_of(favourite);
    const Kernel& kernel = plan.kernels[position];
    Names plain{std::vector<std::string>(graph.size()), std::vector<std::string>(graph.size())};
    int count = 0;
    for (const auto tensors : {tensors_read, tensors_written, tensors_passed}) {
      for (const NodeId tensor : tensors(graph, kernel)) plain.tensors[tensor] = fmt::format("tensor_{}", count++);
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

void explain(const Planned& planned, Compilation& result) {
  const SourceGraph& source = planned.source;
  for (const RunTimeSize& size : source.sizes)
    result.explanation.push_back(fmt::format("{}: a run-time size, {}", size.name, size.expression));
  Remarks decided;
  for (const Decision& decision : planned.decisions) {
    if (decision.name == kWholeModule && decision.chosen != kLibrary) continue;
    decided.add(decision.name, fmt::format("{} (of {})", decision.chosen, join(decision.options, ", ")));
  }
  decided.append_to(result.explanation);
  for (const Step& step : result.steps) {
    const auto calls = std::ranges::count(result.uses, step.name, &StepUse::step);
    result.explanation.push_back(step.name + ": " + planned.naming.purposes[step.kernel] +
                                 (calls > 1 ? fmt::format(" It is called {} times.", calls) : ""));
    for (const Refused& refused : planned.plan.refused) {
      if (refused.reader != planned.plan.kernels[step.kernel].root) continue;
      const std::string tensor = planned.naming.names.tensors[tensors_of(planned.graph, refused.node)[0]];
      result.explanation.push_back(fmt::format("  does not fuse {}: {}", tensor, refused.reason));
    }
  }
  Remarks left;
  for (const Node& node : planned.graph.nodes) {
    const Library* library = node.as<Library>();
    if (library == nullptr) continue;
    ++result.launches;
    if (!library->definitions.empty()) {
      left.add(operator_name(source, node), fmt::format("runs the file's own {}", library->name));
      if (std::ranges::count(result.own_calls, library->name) == 0) result.own_calls.push_back(library->name);
      continue;
    }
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

/// Adds a step for each kernel that repeats no earlier one, and a call for all. Gives what each step launches.
std::vector<Launches> add_steps(const Planned& planned, const Choices& choices, std::vector<Step>& steps,
                                std::vector<StepCall>& calls) {
  Identifiers names = planned.naming.step_names;
  std::map<std::string, std::string> function_by_key;
  std::vector<Launches> launched;
  for (size_t kernel = 0; kernel < planned.plan.kernels.size(); ++kernel) {
    Step step{.name = names.first_free(planned.naming.steps[kernel]), .kernel = kernel};
    const std::vector<Implementation> schedules = planned.implementations(step);
    Launches launches = schedules[0].launches(true);
    const Starts starts = planned.source.jax ? Starts{} : starts_of(launches);
    step.key = planned.key(kernel, counted_from(launches, starts));
    const auto [function, is_new] = function_by_key.try_emplace(step.key, step.name);
    calls.push_back({function->second, {}, starts});
    if (!is_new) continue;
    names.reserve(step.name);
    const auto given = choices.schedules.find(step.key);
    auto chosen = given == choices.schedules.end() ? schedules.end() : find_schedule(schedules, given->second);
    if (chosen == schedules.end()) chosen = schedules.begin();
    if (chosen != schedules.begin()) launches = chosen->launches(true);
    for (const tile::Buffer& input : launches.inputs)
      step.arguments.push_back({input.name, typical(input.shape), input.dtype});
    if (step.arguments.empty() && planned.target.needs_device_argument()) step.arguments.push_back({"like", {0}});
    for (const Implementation& schedule : schedules) step.schedules.push_back(schedule.name);
    step.chosen = chosen->name;
    step.estimated_ms = chosen->estimated_seconds * 1e3;
    steps.push_back(std::move(step));
    launched.push_back(std::move(launches));
  }
  return launched;
}

/// The user's lines whose indices a step checks, in any of its calls.
std::string origin_of_checks(const Planned& planned, const std::vector<StepCall>& calls, const std::string& step) {
  constexpr size_t kMostCited = 3;
  std::set<std::string> lines;
  const auto add = [&](const Kernel& kernel) {
    for (const Instance& instance : kernel.space.instances) {
      const Node& node = planned.graph[instance.node];
      if (instance.is_computed() && checks_index(node) && node.source >= 0)
        lines.insert(planned.source.operators[node.source].origin);
    }
  };
  for (size_t kernel = 0; kernel < calls.size(); ++kernel) {
    if (calls[kernel].function != step) continue;
    add(planned.plan.kernels[kernel]);
    std::ranges::for_each(planned.plan.kernels[kernel].riders, add);
  }
  return lines.contains("") || lines.size() > kMostCited ? "" : join(lines, " or ");
}

/// What the calls that are no library's need, each once.
std::string own_definitions(const Graph& graph) {
  std::string code;
  std::set<std::string> seen;
  for (const Node& node : graph.nodes) {
    if (!node.is<Library>()) continue;
    for (const std::string& definition : node.as<Library>()->definitions) {
      if (seen.insert(definition).second) code += "\n\n" + definition;
    }
  }
  return code;
}

Compilation written(const Planned& planned, const Choices& choices) {
  const SourceGraph& source = planned.source;
  HostPlan host{source, planned.graph, planned.plan, planned.naming, {}, planned.is_replayed};
  Compilation result{.decisions = planned.decisions, .launches = static_cast<int>(planned.plan.kernels.size())};
  std::vector<Launches> launched = add_steps(planned, choices, result.steps, host.calls);
  std::map<std::string, std::vector<StepCall*>> calls;
  for (StepCall& call : host.calls) calls[call.function].push_back(&call);
  std::string code = own_definitions(planned.graph);
  for (size_t i = 0; i < result.steps.size(); ++i) {
    Step& step = result.steps[i];
    std::vector<Starts*> starts;
    for (StepCall* call : calls[step.name]) starts.push_back(&call->starts);
    keep_differences(starts);
    step.starts = *starts[0];
    Launches launches = counted_from(std::move(launched[i]), step.starts);
    launches.origin = origin_of_checks(planned, host.calls, step.name);
    const std::vector<Extent> sizes = sizes_of(launches);
    for (StepCall* call : calls[step.name]) call->sizes = sizes;
    for (const tile::Buffer& buffer : launches.scratch) host.counts.push_back(element_count(buffer.shape));
    step.sizes = typical(sizes);
    code += planned.code(step, launches);
  }
  result.source = planned.target.module_file(host, code);
  for (size_t kernel = host.calls.size(); kernel-- > 0;) {
    const Space& space = planned.plan.kernels[kernel].space;
    const std::optional<Sides> sides = find_sides(planned.graph, space);
    const std::string next = result.uses.empty() ? "" : result.uses.back().decision;
    result.uses.push_back({host.calls[kernel].function,
                           sides ? operator_name(source, planned.graph[space[sides->instance].node]) : next});
  }
  explain(planned, result);
  return result;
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
    const std::vector<Implementation> known = planned.implementations(step);
    for (const std::string& name : step.schedules) {
      const auto schedule = find_schedule(known, name);
      ensure(schedule != known.end(), "a schedule is asked for by a name that compile gave it");
      files.push_back(target->step_file(planned.code(step, counted_from(schedule->launches(false), step.starts))));
    }
  }
  return files;
}

}  // namespace kw
