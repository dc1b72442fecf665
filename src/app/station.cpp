#include "app/station.h"

#include <algorithm>

#include "app/output.h"
#include "base/files.h"
#include "search/ascend_chip.h"
#include "search/repair.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// One times while the others load code or wait their turn; more would only hold device memory.
constexpr int kMostTimingWorkers = 5;

}  // namespace

Outcome outcome_of(const Verdict& verdict, const std::string& source) {
  return {verdict_json(verdict), describe(verdict), source};
}

std::string to_text(const Outcome& outcome) {
  return json_line({{"report", outcome.report},
                    {"description", outcome.description},
                    {"source", outcome.source},
                    {"usable", outcome.usable()},
                    {"rejected_sources", outcome.rejected_sources}});
}

Outcome outcome_from(const std::string& text) {
  const Json json = Json::parse(text);
  return {json.at("report"), json.at("description"), json.at("source"), json.at("rejected_sources")};
}

Station::Station(const ForkServerConfig& config, const std::string& cache_path, int jobs)
    : cache_(cache_path.empty() ? state_folder() + "/tuning.jsonl" : cache_path),
      server_(config),
      judge_(server_),
      optimizer_(server_, judge_, cache_, std::min(jobs, kMostTimingWorkers)) {}

Json Station::machine() { return machine_json(server_.machine()); }

Outcome Station::judge(const Request& request, JudgeOptions options) {
  const auto under = [&](Rules rules) {
    options.rules = rules;
    return outcome_of(judge_.judge(request.task, request.candidate, options), request.candidate.text);
  };
  const Rules asked = options.rules;
  if (!request.reports_strict) return under(asked);
  // Strict goes first: most verdicts then need no second judging, as what is that accurate is within 1e-2.
  Outcome outcome = under(Rules::strict);
  const bool passed = outcome.is(Status::pass);
  // KernelBench's tolerance can also be the tighter of the two.
  if (asked != Rules::strict && (outcome.is(Status::wrong) || (passed && asked == Rules::kernelbench)))
    outcome = under(asked);
  outcome.report["strict_passed"] = passed;
  return outcome;
}

Outcome Station::run(Request request) {
  request.options.chip =
      settled_chip(request.options.target, request.options.chip, server_.machine(), request.candidate.text);
  JudgeOptions options = request.options.judge;
  options.chip = request.options.chip;
  Outcome outcome;
  if (request.action == Action::judge) {
    outcome = judge(request, options);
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
    outcome = {optimized_json(optimized, request.explain), describe(optimized.verdict)};
    if (optimized.compilation) outcome.source = optimized.compilation->source;
    for (const Rejection& rejection : optimized.rejections) {
      outcome.rejected_sources.push_back(rejection.compilation.source);
    }
  }
  outcome.report["machine"] = machine();
  return outcome;
}

}  // namespace kw
