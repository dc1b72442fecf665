#include "app/commands.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "app/output.h"
#include "app/session.h"
#include "base/error.h"
#include "base/files.h"
#include "judge/judge.h"
#include "search/capture.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

int exit_status(const Verdict& verdict) { return verdict.status == Status::pass ? kExitPass : kExitOtherVerdict; }

/// Refuses, before any long work, an output that could not be written or would replace the task.
void check_output(const Settings& settings) {
  struct stat task {};
  struct stat output {};
  if (stat(settings.output.c_str(), &output) != 0) return;
  if (S_ISDIR(output.st_mode)) throw UserError(fmt::format("{} is a folder; give -o a file's name", settings.output));
  if (stat(settings.task_path.c_str(), &task) == 0 && task.st_dev == output.st_dev && task.st_ino == output.st_ino) {
    throw UserError(fmt::format("{} is the task itself; give -o another name", settings.output));
  }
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

std::string closing_words(const Settings& settings, const Optimized& optimized) {
  if (!optimized.usable()) return "Nothing was written.\n";
  if (optimized.verdict.status == Status::unsupported) {
    return fmt::format(
        "Wrote {}, UNVERIFIED. To check the same plan at a smaller size, shrink the task's constants with --set, as in "
        "--set batch_size=2.\n",
        settings.output);
  }
  const size_t steps = optimized.compilation->steps.size();
  if (steps == 0) return fmt::format("Wrote {}, which leaves every operator to the library.\n", settings.output);
  return fmt::format("Wrote {}: {} fused step{}, {}.\n", settings.output, steps, steps == 1 ? "" : "s",
                     optimized.variants.empty() ? "scheduled by the cost model" : "tuned on this machine");
}

}  // namespace

int run_optimize(const Settings& settings) {
  const Task task = read_task(settings, settings.task_path);
  check_output(settings);
  OptimizeOptions options = settings.optimize;
  options.progress = print_progress;
  const Archived<Optimized> archived = Session(settings).optimize(task, options);
  const Optimized& optimized = archived.result;
  if (optimized.usable()) write_file(settings.output, optimized.compilation->source);

  if (settings.json) {
    Json json = optimized_json(archived, settings.explain);
    json["output"] = optimized.usable() ? Json(settings.output) : Json();
    print_json(json);
    if (optimized.verdict.status != Status::pass) print_progress(closing_words(settings, optimized));
  } else {
    if (settings.explain && optimized.compilation) print(explain(*optimized.compilation) + "\n");
    print(describe(optimized.verdict) + closing_words(settings, optimized));
  }
  return exit_status(optimized.verdict);
}

int run_compile(const Settings& settings) {
  const Task task = read_task(settings, settings.task_path);
  check_output(settings);
  ForkServer server(server_config(settings));
  Capture captured;
  try {
    captured = capture(server, task, settings.optimize.judge.timeout_s);
  } catch (const WorkerFailure& failure) {
    const Verdict verdict = capture_verdict(task, failure);
    if (settings.json) print_json(verdict_json(verdict));
    print_failure(verdict.message, /*json=*/false);
    return kExitOtherVerdict;
  }
  if (task.precision == TaskPrecision::tf32) assume_tf32(captured.graph);
  const Chip& chip = settings.optimize.chip.empty() ? chip_of(server.machine()) : chip_named(settings.optimize.chip);
  const Compilation compilation = compile(captured.graph, chip, settings.choices);
  check_choices(settings.choices, compilation);

  const bool to_file = !settings.output.empty();
  if (to_file) write_file(settings.output, compilation.source);
  if (settings.json) {
    print_json({{"chip", chip.name},
                {"library_calls", compilation.library_calls},
                {"plan", plan_json(compilation, settings.explain)},
                {to_file ? "output" : "source", to_file ? settings.output : compilation.source}});
    return kExitPass;
  }
  if (settings.explain) fmt::print(to_file ? stdout : stderr, "{}", explain(compilation));
  print(to_file ? fmt::format("Wrote {} for the {}, neither tuned nor judged.\n", settings.output, chip.name)
                : compilation.source);
  return kExitPass;
}

int run_judge(const Settings& settings) {
  const Task task = read_task(settings, settings.task_path);
  const Source candidate = read_source(settings.candidate_path);
  JudgeOptions options = settings.optimize.judge;
  options.chip = settings.optimize.chip;
  options.progress = print_progress;
  const Archived<Verdict> judged = Session(settings).judge(task, candidate, options, settings.provenance);
  settings.json ? print_json(judged_json(judged)) : print(describe(judged.result));
  return exit_status(judged.result);
}

}  // namespace kw
