#include "app/session/station.h"

#include <algorithm>

#include "app/output.h"
#include "base/error.h"
#include "base/files.h"
#include "search/ascend_chip.h"
#include "search/repair/repair.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// One times while the others load code or wait their turn. Their untimed work, such as a library's first call, holds
/// up all timing, so the more of them that do it at once the better.
constexpr int kMostTimingWorkers = 12;

/// As `_core.Chip` takes them. A GPU need not be in the table.
nlohmann::json arguments_of(const Chip& chip) {
  if (!chip.is_gpu()) return {{"name", chip.name}};
  return {{"name", chip.name},         {"capability", chip.capability},
          {"cores", chip.cores},       {"shared_bytes_per_block", chip.shared_bytes_per_block},
          {"l2_bytes", chip.l2_bytes}, {"memory_bytes_per_s", chip.memory_bytes_per_s}};
}

}  // namespace

Outcome outcome_of(const Verdict& verdict, const std::string& source) {
  return {verdict_json(verdict), describe(verdict), source, {}, feedback(verdict)};
}

std::string to_text(const Outcome& outcome) {
  return json_line({{"report", outcome.report},
                    {"description", outcome.description},
                    {"source", outcome.source},
                    {"usable", outcome.usable()},
                    {"rejected_sources", outcome.rejected_sources},
                    {"feedback", outcome.feedback}});
}

Outcome outcome_from(const std::string& text) {
  const Json json = Json::parse(text);
  return {json.at("report"), json.at("description"), json.at("source"), json.at("rejected_sources"),
          json.at("feedback")};
}

Station::Station(const ForkServerConfig& config, const Settings& settings)
    : cache_(settings.cache_path.empty() ? state_folder() + "/tuning.jsonl" : settings.cache_path,
             settings.tunes_anonymously),
      server_(config),
      judge_(server_),
      optimizer_(server_, judge_, cache_, std::min(jobs_per_station(settings), kMostTimingWorkers)) {}

Json Station::machine() { return machine_json(server_.machine()); }

Outcome Station::judge(const Request& request, JudgeOptions options) {
  options.reports_strict = request.reports_strict;
  return outcome_of(judge_.judge(request.task, request.candidate, options), request.candidate.text);
}

bool Station::has_workers() {
  try {
    server_.spawn({.module = "kernelwright.worker.probe", .uses_gpu = false});
    return true;
  } catch (const UserError&) {
    return false;
  }
}

void Station::preload(const std::vector<std::string>& modules) {
  server_.spawn({.module = "kernelwright.worker.probe", .uses_gpu = false, .preloaded = modules});
}

/// The compiler runs in the worker too, so that no task can cost this process its memory, its stack or its time.
Outcome Station::compile(const Request& request) {
  const OptimizeOptions& options = request.options;
  const Chip& chip = chip_for(options.chip, server_.machine());
  Choices choices;
  settle_back_end(choices, request.task, chip, server_.machine());
  try {
    const nlohmann::json emitted = server_.spawn({.module = "kernelwright.tuning.untuned", .uses_gpu = false})
                                       .call("emit",
                                             {{"task", request.task},
                                              {"chip", arguments_of(chip)},
                                              {"target", name_of(options.target)},
                                              {"decisions", choices.decisions}},
                                             options.judge.timeout_s);
    Outcome outcome = outcome_of({.status = Status::unsupported,
                                  .message = "neither tuned nor judged",
                                  .library_calls = emitted.at("library_calls")});
    outcome.report["source"] = outcome.source = emitted.at("source");
    return outcome;
  } catch (const WorkerFailure& failure) {
    return outcome_of(capture_verdict(request.task, failure));
  }
}

Outcome Station::run(Request request) {
  if (request.task.is_training && (is_jax(request.task) || request.action == Action::compile))
    throw UserError("--train is for PyTorch tasks, and not for compile");
  const Machine& here = server_.machine(request.action == Action::optimize ? capturing_module(request.task) : "");
  request.options.chip = settled_chip(request.options.target, request.options.chip, here, request.candidate.text);
  JudgeOptions options = request.options.judge;
  options.chip = request.options.chip;
  Outcome outcome;
  if (request.action == Action::judge) {
    outcome = judge(request, options);
  } else if (request.action == Action::compile) {
    outcome = compile(request);
  } else if (request.action == Action::repair) {
    const Repair repaired = repair(judge_, request.task, request.candidate, options);
    outcome = outcome_of(repaired.verdict, repaired.text);
    outcome.report["changes"] = repaired.changes;
    if (!repaired.changes.empty()) {
      outcome.report["rejected"] = Json::array({{{"verdict", verdict_json(repaired.before)}}});
      outcome.rejected_sources = {request.candidate.text};
    }
  } else {
    const Optimized optimized = optimizer_.optimize(request.task, request.options);
    outcome = outcome_of(optimized.verdict);
    outcome.report = optimized_json(optimized, request.explain);
    if (optimized.compilation) outcome.source = optimized.compilation->source;
    for (const Rejection& rejection : optimized.rejections) {
      outcome.rejected_sources.push_back(rejection.compilation.source);
    }
  }
  outcome.report["machine"] = machine();
  return outcome;
}

}  // namespace kw
