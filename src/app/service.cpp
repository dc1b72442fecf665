#include "app/service.h"

#include <fmt/core.h>

#include <array>
#include <random>

#include "app/fields.h"
#include "app/kernelgym.h"
#include "base/error.h"
#include "base/wall_clock.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kLongestId = 100;
constexpr size_t kLargestBatch = 100;

std::string new_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy());
}

/// A client may not tie up the GPU for longer than KernelGYM's could, nor fill the archive with dangling parents.
Request v1_request(const Json& body) {
  Request request = request_from(body);
  if (request.action != Action::judge) throw UserError("action must be judge");
  if (request.parent) throw UserError("parent cannot be set through the server");
  Fields(body).number("timeout", 300, 1, 3600);
  Fields(body).number("timing", 0, 0, 10);
  return request;
}

Json v1_result(const Job& job, const RewardWeights& weights) {
  constexpr std::array kStates{"pending", "processing", "done", "cancelled"};
  const Json verdict = job.state == JobState::done ? Json::parse(job.result) : Json();
  return {{"id", job.id},
          {"state", kStates.at(static_cast<size_t>(job.state))},
          {"submitted_at", job.submitted_at},
          {"completed_at", job.completed_at.empty() ? Json() : Json(job.completed_at)},
          {"verdict", verdict},
          {"reward", verdict.is_null() ? Json() : reward_json(verdict, weights)}};
}

}  // namespace

Reply error_reply(int status, const std::string& message) { return {status, json_line({{"detail", message}})}; }

Service::Service(JobQueue& queue, ServeSettings settings, Request defaults, Judging judging, Json facts)
    : queue_(queue), settings_(std::move(settings)), defaults_(std::move(defaults)), judging_(std::move(judging)) {
  facts_ = std::move(facts);
}

std::string Service::result_of(const Job& job) {
  const WallClock clock;
  Outcome outcome;
  try {
    outcome = judging_(request_from(Json::parse(job.request)));
  } catch (const UserError&) {
    throw;
  } catch (const std::exception& error) {
    outcome = outcome_of({.status = Status::unsupported, .message = error.what()});
  }
  outcome.report["wall_seconds"] = clock.seconds();
  const std::scoped_lock lock(mutex_);
  ++verdicts_[outcome.report.at("status")];
  judging_s_ += clock.seconds();
  return json_line(outcome.report);
}

void Service::work() {
  try {
    while (const std::optional<Job> job = queue_.take()) queue_.finish(*job, result_of(*job));
  } catch (const std::exception& error) {
    // The workers, the cluster or the disk have gone. Going on would fail every job; after a restart they all run.
    drain();
    const std::scoped_lock lock(mutex_);
    breakdown_ = error.what();
  }
}

void Service::drain() {
  draining_ = true;
  queue_.close();
}

std::string Service::breakdown() const {
  const std::scoped_lock lock(mutex_);
  return breakdown_;
}

struct Service::Submission {
  std::string id;
  int priority = 0;
  bool replaces = false;
  std::string request;
};

Service::Submission Service::submission_from(Dialect dialect, const Json& json) const {
  const Fields fields(json);
  const bool gym = dialect != Dialect::v1;
  const std::string id =
      gym ? fields.text("task_id", std::nullopt, 1, kLongestId) : fields.text("id", new_id(), 1, kLongestId);
  Request request = gym ? gym_request(json, defaults_.options.judge.rules) : v1_request(json);
  const bool is_for_another_kind =
      request.options.target == Target::Ascend && defaults_.options.target != Target::Ascend;
  if (request.options.chip.empty() && !is_for_another_kind) request.options.chip = defaults_.options.chip;
  if (!request.options.chip.empty()) check_runs_on(request.options.target, chip_named(request.options.chip));
  if (gym || fields.find("timing") == nullptr) request.options.judge.timing_s = defaults_.options.judge.timing_s;
  return {id, fields.choice("priority", 1, {"low", "normal", "high"}), fields.flag("force_refresh"),
          json_line(request_json(request))};
}

std::optional<Reply> Service::admit(const Submission& submission) {
  if (draining_) return error_reply(503, "the server is shutting down");
  JobQueue::Admission admission{};
  try {
    admission = queue_.submit(submission.id, submission.priority, submission.request, submission.replaces);
  } catch (const UserError& error) {
    return error_reply(503, error.what());
  }
  const std::scoped_lock lock(mutex_);
  if (admission == JobQueue::Admission::accepted) ++accepted_;
  if (admission != JobQueue::Admission::full) return std::nullopt;
  ++refused_;
  return error_reply(429, "the queue is full");
}

Reply Service::submit(Dialect dialect, const std::string& body, double wait_s) {
  const Json json = parse_object(body);
  const Submission submission = submission_from(dialect, dialect == Dialect::workflow ? gym_workflow_job(json) : json);
  const std::optional<Reply> refusal = admit(submission);
  return refusal ? *refusal : look_up(dialect, submission.id, wait_s);
}

Reply Service::submit_batch(const std::string& body, double wait_s) {
  const Json json = parse_object(body);
  const Fields fields(json);
  const std::string id = fields.text("batch_id", std::nullopt, 0, kLongestId);
  const Json* tasks = fields.find("tasks");
  if (tasks == nullptr || !tasks->is_array() || tasks->empty() || tasks->size() > kLargestBatch) {
    throw UserError(fmt::format("tasks must be a list of 1 to {}", kLargestBatch));
  }
  std::vector<Submission> submissions;
  for (const Json& task : *tasks) {
    try {
      submissions.push_back(submission_from(Dialect::kernelgym, task));
    } catch (const UserError& error) {
      throw UserError(fmt::format("tasks[{}]: {}", submissions.size(), error.what()));
    }
  }
  for (const Submission& submission : submissions) {
    if (const std::optional<Reply> refusal = admit(submission)) return *refusal;
  }
  const WallClock clock;
  std::vector<Job> jobs;
  for (const Submission& submission : submissions) {
    const std::optional<Job> job = queue_.find(submission.id, std::max(0.0, wait_s - clock.seconds()));
    if (!job) return error_reply(404, fmt::format("the result of {} has expired", submission.id));
    jobs.push_back(*job);
  }
  return {200, json_line(gym_batch_result(id, jobs))};
}

Reply Service::look_up(Dialect dialect, const std::string& id, double wait_s, bool needs_result) {
  const std::optional<Job> job = queue_.find(id, wait_s);
  if (!job) return error_reply(404, "there is no such job");
  if (needs_result && job->state != JobState::done) return error_reply(404, "the job has no result");
  if (dialect == Dialect::workflow) return {200, json_line(gym_workflow_result(*job))};
  return {200, json_line(dialect == Dialect::kernelgym ? gym_result(*job) : v1_result(*job, settings_.weights))};
}

Reply Service::cancel(Dialect dialect, const std::string& id) {
  queue_.cancel(id);
  return look_up(dialect, id, 0);
}

Reply Service::health() const {
  Json json = {{"status", draining_ ? "draining" : "healthy"},
               {"pending", queue_.pending()},
               {"processing", queue_.processing()}};
  json.update(facts_);
  return {draining_ ? 503 : 200, json_line(json)};
}

Reply Service::queue_status() const {
  return {200, json_line({{"pending", queue_.pending()}, {"processing", queue_.processing()}})};
}

Reply Service::workers_status() const {
  Json workers = Json::object();
  for (int station = 0; station < facts_.value("stations", 0); ++station) {
    workers[fmt::format("station_{}", station)] = {{"device", facts_.at("machine").at("gpu")},
                                                   {"status", draining_ ? "draining" : "online"}};
  }
  return {200, json_line(workers)};
}

Reply Service::metrics() const {
  std::string text;
  const auto family = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP kernelwright_{0} {2}\n# TYPE kernelwright_{0} {1}\n", name, type, help);
  };
  const auto single = [&](std::string_view name, std::string_view type, std::string_view help, auto value) {
    family(name, type, help);
    text += fmt::format("kernelwright_{} {}\n", name, value);
  };
  const std::scoped_lock lock(mutex_);
  single("jobs_pending", "gauge", "Jobs waiting in the queue.", queue_.pending());
  single("jobs_processing", "gauge", "Jobs being judged.", queue_.processing());
  single("jobs_accepted_total", "counter", "Jobs accepted.", accepted_);
  single("jobs_refused_total", "counter", "Jobs refused because the queue was full.", refused_);
  single("judging_seconds_total", "counter", "Wall time of all judging, summed over jobs.", judging_s_);
  family("verdicts_total", "counter", "Verdicts given.");
  for (const auto& [status, count] : verdicts_) {
    text += fmt::format("kernelwright_verdicts_total{{status=\"{}\"}} {}\n", status, count);
  }
  return {200, text, "text/plain; version=0.0.4"};
}

}  // namespace kw
