#include "app/session/assistant.h"

#include <fmt/core.h>

#include <map>

#include "app/output.h"
#include "base/error.h"
#include "base/files.h"
#include "base/turnstile.h"
#include "data/corpus/indexing.h"
#include "data/json_view.h"
#include "judge/process/releases.h"
#include "search/ascend_chip.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// More would only wait for the GPU, holding its memory.
constexpr int kMostJudgedAtOnce = 4;

Appraisal appraisal_of(const Outcome& outcome) {
  return {outcome.is(Status::pass), outcome.is_blameless(), outcome.find<double>("speedup"), outcome.feedback,
          outcome.find<int64_t>("attempt")};
}

Json or_null(const auto& value) { return value ? Json(*value) : Json(); }

}  // namespace

Assistant::Assistant(const ModelSettings& settings) : settings_(settings) {
  if (settings.endpoint.url.empty()) return;
  ChatEndpoint endpoint = settings.endpoint;
  endpoint.key = environment_variable(settings.key_variable);
  endpoint.key.erase(endpoint.key.find_last_not_of(" \r\n") + 1);
  endpoint.progress = print_progress;
  chat_ = open_chat(endpoint);
  if (settings.prompt_path.empty()) return;
  prompt_ = read_source(settings.prompt_path).text;
  if (prompt_.find("{task}") == std::string::npos) {
    throw UserError(fmt::format("{} must say where the task goes, with {{task}}", settings.prompt_path));
  }
}

Outcome Assistant::run(Session& session, const Request& request) const {
  if (!chat_ || request.action == Action::judge) return session.run(request);
  const bool repairs = request.action == Action::repair;
  Assignment assignment{
      .prompt = prompt_,
      .task = request.task.source.text,
      .class_name = (request.task.entry_point.empty() ? "Model" : request.task.entry_point) + "New",
      .device = session.machine().at("gpu").is_null() ? "an NVIDIA GPU" : session.machine().value("gpu", ""),
      .stops_at_a_pass = repairs};
  if (is_jax(request.task)) {
    assignment.target = Target::Pallas;
    assignment.has_pallas_triton = has_pallas_triton({.jax = text_at(session.machine(), "jax")});
    if (assignment.task.find("class " + assignment.class_name.substr(0, assignment.class_name.size() - 3)) ==
        std::string::npos) {
      assignment.class_name = "pallas_kernel";
    }
    const std::string& chip = request.options.chip;
    if (!chip.empty() && chip_named(chip).tpu) assignment.device = fmt::format("a TPU {}", chip_named(chip).name);
  }
  const Json npu = session.machine().at("npu");
  const Machine machine{.gpu = session.machine().at("gpu").is_null() ? "" : assignment.device,
                        .npu = npu.is_null() ? "" : npu.get<std::string>()};
  const std::string chip = settled_chip(request.options.target, request.options.chip, machine, request.candidate.text);
  if (!chip.empty() && chip_named(chip).npu) {
    assignment.target = Target::Ascend;
    assignment.device = fmt::format("an Ascend {} NPU with {} vector cores", chip, chip_named(chip).cores);
  }
  for (const auto& [name, value] : request.task.overrides)
    assignment.task += fmt::format("# It is run with {} = {}\n", name, value);

  if (settings_.examples > 0) {
    Corpus corpus(corpus_path());
    assignment.examples = examples_for(corpus, request.task, request.options.target, settings_.examples);
  }

  std::optional<Outcome> result;
  if (repairs || !settings_.from_scratch) {
    result = session.run(request);
    // A task that only the compiler cannot take is still open to a model.
    const bool unjudgeable = result->is(Status::bad_task) || (result->is_blameless() && !result->source.empty());
    if (unjudgeable || (repairs && result->is(Status::pass))) return *result;
    if (!result->source.empty()) assignment.start = Draft{.code = result->source, .appraisal = appraisal_of(*result)};
  }

  std::mutex mutex;
  Turnstile judging(kMostJudgedAtOnce);
  std::map<std::pair<int, int>, Outcome> outcomes;
  const auto appraise = [&](const Draft& draft, std::optional<int64_t> parent) {
    Request check = request;
    check.action = Action::judge;
    check.candidate = {"model_new.py", draft.code};
    check.author = settings_.endpoint.model;
    check.parent = parent;
    check.rollout.prompt = json_line(messages_json(draft.prompt));
    check.rollout.reply = draft.reply.text;
    check.rollout.reasoning = draft.reply.reasoning;
    check.options.judge.progress = nullptr;
    const std::scoped_lock turn(judging);
    const Outcome outcome = session.run(check);
    request.options.progress(fmt::format("turn {}, sample {}: {}", draft.turn, draft.sample,
                                         outcome.description.substr(0, outcome.description.find('\n'))));
    const std::scoped_lock lock(mutex);
    return appraisal_of(outcomes[{draft.turn, draft.sample}] = outcome);
  };
  const Writing writing = write_kernels(chat_, appraise, assignment, settings_.limits);

  if (const Draft* best = best_draft(writing.drafts, assignment.start))
    result = outcomes.at({best->turn, best->sample});
  if (!result && !outcomes.empty()) result = outcomes.rbegin()->second;
  if (!result && writing.drafts.empty()) {
    result =
        outcome_of({.status = Status::unsupported, .message = "the model wrote nothing: " + writing.warnings.at(0)});
  }
  if (!result) result = outcome_of({.status = Status::compile_error, .message = "no reply of the model's held code"});

  Json& summary = result->report["llm"] = {{"model", settings_.endpoint.model}, {"samples", settings_.limits.samples},
                                           {"turns", settings_.limits.turns},   {"tokens", writing.tokens},
                                           {"drafts", Json::array()},           {"endpoint_failures", Json::array()}};
  for (const auto& [turn, sample] : writing.failures)
    summary["endpoint_failures"].push_back({{"turn", turn}, {"sample", sample}});
  for (const Draft& draft : writing.drafts) {
    const auto judged = outcomes.find({draft.turn, draft.sample});
    summary["drafts"].push_back({{"turn", draft.turn},
                                 {"sample", draft.sample},
                                 {"status", judged == outcomes.end() ? Json() : judged->second.report.at("status")},
                                 {"speedup", or_null(draft.appraisal.speedup)},
                                 {"attempt", or_null(draft.appraisal.attempt)}});
  }
  for (const std::string& warning : writing.warnings) {
    request.options.progress("warning: " + warning);
    result->report["warnings"].push_back(warning);
  }
  return *result;
}

}  // namespace kw
