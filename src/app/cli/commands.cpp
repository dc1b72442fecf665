#include "app/cli/commands.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "app/cli/output_guard.h"
#include "app/output.h"
#include "app/session/assistant.h"
#include "app/session/session.h"
#include "base/error.h"
#include "base/files.h"
#include "base/plural.h"
#include "search/ascend_chip.h"
#include "search/capture.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// Refuses, before any long work, an output that could not be written or would replace an input. A repair may replace
/// its candidate.
void check_output(const Settings& settings) {
  std::vector<std::string> inputs = settings.allow_read;
  inputs.insert(inputs.end(), {settings.task_path, settings.cache_path, settings.model.prompt_path});
  check_output_file(settings.output, inputs);
}

void check_choices(const Choices& choices, const Compilation& compilation) {
  std::string known;
  std::map<std::string, std::string> unmet = choices.decisions;
  for (const Decision& decision : compilation.decisions) {
    for (const std::string& option : decision.options) known += fmt::format(" {}={}", decision.name, option);
    const auto wanted = unmet.find(decision.name);
    if (wanted != unmet.end() && wanted->second == decision.chosen) unmet.erase(wanted);
  }
  if (unmet.empty()) return;
  throw UserError(fmt::format("--choose {}={} is not open for this task; these are:{}", unmet.begin()->first,
                              unmet.begin()->second, known));
}

std::string explanation_in(const Json& plan) {
  std::string text;
  for (const std::string line : plan.value("explanation", Json::array())) text += line + "\n";
  return text;
}

std::string closing_words(const Settings& settings, const Outcome& outcome) {
  if (!outcome.usable()) return "Nothing was written.\n";
  if (outcome.is(Status::unsupported) && settings.request.options.target == Target::Cuda)
    return fmt::format("Wrote {}, UNVERIFIED. Checking CUDA C++ takes a Hopper GPU.\n", settings.output);
  if (outcome.is(Status::unsupported)) {
    return fmt::format(
        "Wrote {}, UNVERIFIED. To check it at a smaller size, shrink the task's constants with --set, as in "
        "--set batch_size=2.\n",
        settings.output);
  }
  if (!outcome.report.contains("plan")) return fmt::format("Wrote {}, by the model.\n", settings.output);
  const size_t steps = outcome.report["plan"].at("steps").size();
  if (steps == 0) return fmt::format("Wrote {}, which leaves every operator to the library.\n", settings.output);
  return fmt::format("Wrote {}: {}, {}.\n", settings.output, counted(steps, "fused step"),
                     outcome.report.at("variants").empty() ? "scheduled by the cost model" : "tuned on this machine");
}

Outcome run_one(const Settings& settings, Request request) {
  check_output(settings);
  const Assistant assistant(settings.model);
  request.options.progress = print_progress;
  if (request.action != Action::optimize) request.options.judge.progress = print_progress;
  Session session(settings, Session::Reach::one_gpu);
  Outcome outcome = assistant.run(session, request);
  const bool has_nothing =
      outcome.source.empty() && outcome.report.contains("llm") && !outcome.report.contains("author");
  if (has_nothing && outcome.report["llm"].at("drafts").empty()) throw UserError(outcome.report.value("message", ""));
  return outcome;
}

int conclude(const Settings& settings, const Outcome& outcome, const std::string& before, const std::string& after) {
  settings.json ? print_json(outcome.report) : print(before + outcome.description + after);
  return outcome.is(Status::pass) ? kExitPass : kExitOtherVerdict;
}

}  // namespace

int run_optimize(const Settings& settings) {
  Outcome outcome = run_one(settings, read_request(settings, Action::optimize, settings.task_path));
  if (outcome.usable()) write_file(settings.output, outcome.source);
  outcome.report["output"] = outcome.usable() ? Json(settings.output) : Json();
  const std::string closing = closing_words(settings, outcome);
  if (settings.json && !outcome.is(Status::pass)) print_progress(closing.substr(0, closing.size() - 1));
  const Json plan = outcome.report.value("plan", Json());
  return conclude(settings, outcome, plan.contains("explanation") ? explanation_in(plan) + "\n" : "", closing);
}

int run_compile(const Settings& settings) {
  const Task task = read_request(settings, Action::optimize, settings.task_path).task;
  check_output(settings);
  ForkServer server(server_config(settings));
  Capture captured;
  try {
    captured = capture(server, task, settings.request.options.judge.timeout_s, settings.request.options.capture);
  } catch (const WorkerFailure& failure) {
    const Verdict verdict = capture_verdict(task, failure);
    if (settings.json) print_json(verdict_json(verdict));
    print_failure(verdict.message, /*json=*/false);
    return kExitOtherVerdict;
  }
  if (task.precision == TaskPrecision::tf32) assume_tf32(captured.graph);
  const std::string named = settled_chip(settings.choices.target, settings.request.options.chip, server.machine());
  const Chip& chip = chip_for(named, server.machine());
  Choices choices = settings.choices;
  const std::optional<Decision> back_end = settle_back_end(choices, task, chip, server.machine());
  Compilation compilation = compile(captured.graph, chip, choices);
  if (back_end) compilation.decisions.push_back(*back_end);
  check_choices(settings.choices, compilation);

  const bool to_file = !settings.output.empty();
  if (to_file) write_file(settings.output, compilation.source);
  if (settings.json) {
    print_json({{"chip", chip.name},
                {"library_calls", compilation.library_calls},
                {"plan", plan_json(compilation, settings.request.explain)},
                {to_file ? "output" : "source", to_file ? settings.output : compilation.source}});
    return kExitPass;
  }
  if (settings.request.explain)
    fmt::print(to_file ? stdout : stderr, "{}", explanation_in(plan_json(compilation, true)));
  print(to_file ? fmt::format("Wrote {} for the {}, neither tuned nor judged.\n", settings.output, chip.name)
                : compilation.source);
  return kExitPass;
}

int run_judge(const Settings& settings) {
  const Request request = read_request(settings, Action::judge, settings.task_path, settings.candidate_path);
  return conclude(settings, run_one(settings, request), "", "");
}

int run_repair(const Settings& settings) {
  Outcome outcome =
      run_one(settings, read_request(settings, Action::repair, settings.task_path, settings.candidate_path));
  std::string changes;
  for (const std::string change : outcome.report.value("changes", Json::array())) changes += change + "\n";
  // A model's draft has no list of changes.
  const bool changed = !changes.empty() || !outcome.report.contains("changes");
  if (changed) write_file(settings.output, outcome.source);
  outcome.report["output"] = changed ? Json(settings.output) : Json();
  return conclude(
      settings, outcome, changes,
      changed ? fmt::format("Wrote {}.\n", settings.output) : "Nothing was changed, so nothing was written.\n");
}

}  // namespace kw
