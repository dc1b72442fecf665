#include "app/serve/service.h"

#include <fmt/core.h>

#include <array>
#include <random>

#include "app/fields.h"
#include "app/serve/kernelgym.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kLongestId = 100;
constexpr size_t kLargestBatch = 100;
/// Above `high`: such a job holds up no other.
constexpr int kCachedPriority = 3;

std::set<std::string> v1_fields() {
  std::set<std::string> names = request_fields();
  // These are the compiler's, but for `archive`, which is for the server's owner to decide.
  for (const char* name : {"budget", "schedules", "explain", "dynamic_axes", "freeze", "archive"}) names.erase(name);
  names.insert({"id", "priority", "force_refresh"});
  return names;
}

/// A client may not tie up the GPU for longer than KernelGYM's could.
Request v1_request(const Json& body) {
  static const std::set<std::string> known = v1_fields();
  const Fields fields(body);
  fields.allow_only(known);
  fields.choice("action", 0, {"judge"});
  fields.number("timeout", 300, 1, 3600);
  fields.number("timing", 0, 0, 10);
  return request_from(body);
}

Json v1_result(const Job& job, const RewardWeights& weights) {
  constexpr std::array kStates{"pending", "processing", "done", "cancelled"};
  Json result = {{"id", job.id},
                 {"state", kStates.at(static_cast<size_t>(job.state))},
                 {"submitted_at", job.submitted_at},
                 {"completed_at", job.completed_at.empty() ? Json() : Json(job.completed_at)},
                 {"verdict", nullptr},
                 {"reward", nullptr},
                 {"feedback", nullptr}};
  if (job.state != JobState::done) return result;
  Json verdict = Json::parse(job.result);
  result["reward"] = reward_json(verdict, weights);
  if (verdict.contains("reward")) result["reward"]["score"] = verdict["reward"];
  result["feedback"] = verdict.value("feedback", verdict.at("message"));
  verdict.erase("feedback");
  result["verdict"] = std::move(verdict);
  return result;
}

Outcome unjudged(const std::string& reason) { return outcome_of({.status = Status::unsupported, .message = reason}); }

}  // namespace

std::string new_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy());
}

/// KernelGYM has `detail` in most errors, and `message` and `error_code` in those of its schema.
Reply error_reply(int status, const std::string& message) {
  Json body = {{"detail", message}};
  if (status == 400) body.update({{"message", message}, {"error_code", "VALIDATION_ERROR"}});
  return {status, json_line(body)};
}

Service::Service(JobQueue& queue, Session& session, ServeSettings settings, Request defaults, bool is_timed)
    : queue_(queue), session_(session), settings_(std::move(settings)), defaults_(std::move(defaults)) {
  facts_ = {{"timed", is_timed}, {"stations", session.stations()}, {"machine", session.machine()}};
}

Outcome Service::try_job(const Job& job) {
  Request request = request_from(Json::parse(job.request));
  // The queue may be from a server that was started with other flags.
  request.options.judge.profile &= settings_.allows_profile;
  request.weights = request.weights.value_or(settings_.weights);
  request.options.judge.stop = job.stop;
  return request.action == Action::compile ? session_.try_out(request) : session_.run(request);
}

/// Throws only if no job at all could be judged.
Outcome Service::outcome_for(const Job& job) {
  if (job.interruptions > JobQueue::kSuspectInterruptions) {
    return unjudged(fmt::format("the server ended {} times while it was judging this job", job.interruptions));
  }
  // A second try, since the workers may have gone through no fault of this job's.
  std::string failure = "the judge failed";
  for (int tries = 0; tries < 2 && !job.stop.stop_requested(); ++tries) {
    try {
      return try_job(job);
    } catch (const std::exception& error) {
      failure = error.what();
    } catch (...) {  // the judge's stages throw values of their own
    }
    session_.revive();
  }
  return unjudged(failure);
}

std::string Service::result_of(const Job& job) {
  const WallClock clock;
  Outcome outcome = outcome_for(job);
  Json& report = outcome.report;
  report["wall_seconds"] = clock.seconds();
  report["feedback"] = outcome.feedback;
  const bool is_verdict = !job.stop.stop_requested() && !report.contains("source");
  if (is_verdict) metrics_.add_verdict(report, 1e-3 * static_cast<double>(job.waited_ms), clock.seconds());
  return json_line(report);
}

void Service::work() {
  try {
    while (const std::optional<Job> job = queue_.take()) queue_.finish(*job, result_of(*job));
  } catch (const std::exception& error) {
    // The disk has gone, or the workers for good. Going on would fail every job; after a restart they all run.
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
  Request request;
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
  if (request.options.judge.profile && !settings_.allows_profile) {
    throw ServiceRefusal(403,
                         "profile runs tools outside the sandbox, so the server must be started with --allow-profile");
  }
  if (!request.options.chip.empty() && chip_named(request.options.chip).tpu && !is_jax(request.task)) {
    throw UserError("a TPU runs JAX tasks, and this is a PyTorch task");
  }
  session_.check_parent(request);
  const Json* weights = gym ? nullptr : fields.find("weights");
  request.weights = weights != nullptr ? weights_from(*weights, settings_.weights) : settings_.weights;
  const bool replaces = fields.flag("force_refresh");
  request.uses_cache = !settings_.no_cache && !replaces && (gym || fields.flag("cache", true));
  const int priority = fields.choice("priority", 1, {"low", "normal", "high"});
  return {id, session_.knows_verdict(request) ? kCachedPriority : priority, replaces, request};
}

void Service::admit(const Submission& submission) {
  if (draining_) throw ServiceRefusal(503, "the server is shutting down");
  const std::string request = json_line(request_json(submission.request));
  JobQueue::Admission admission{};
  try {
    admission = queue_.submit(submission.id, submission.priority, request, submission.replaces);
  } catch (const UserError& error) {
    throw ServiceRefusal(503, error.what());
  }
  if (admission == JobQueue::Admission::accepted) metrics_.count(Metrics::Event::accepted);
  if (admission != JobQueue::Admission::full) return;
  metrics_.count(Metrics::Event::refused);
  throw ServiceRefusal(429, "the queue is full");
}

Reply Service::submit(Dialect dialect, const std::string& body, double wait_s) {
  const Json json = parse_object(body);
  const Submission submission = submission_from(dialect, dialect == Dialect::workflow ? gym_workflow_job(json) : json);
  admit(submission);
  return look_up(dialect, submission.id, wait_s);
}

Json Service::complete(Action action, const std::string& id, const Json& body) {
  constexpr double kWeekS = 7 * 24 * 3600;
  Submission submission = submission_from(Dialect::v1, body);
  submission.id = id;
  submission.replaces = true;
  submission.request.action = action;
  admit(submission);
  return v1_result(queue_.find(id, kWeekS).value(), settings_.weights);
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
  for (const Submission& submission : submissions) admit(submission);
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
  const bool was_open = queue_.cancel(id);
  if (was_open) metrics_.count(Metrics::Event::cancelled);
  if (dialect == Dialect::v1) return look_up(dialect, id, 0);
  if (!was_open) return error_reply(404, "there is no such job, or it is over");
  return {200, json_line({{"task_id", id}, {"status", "cancelled"}, {"message", "the job is cancelled"}})};
}

Reply Service::health() const {
  Json json = {{"status", draining_ ? "draining" : "healthy"},
               {"pending", queue_.pending()},
               {"processing", queue_.processing()},
               {"queue_status", {{"pending", queue_.pending()}, {"processing", queue_.processing()}}},
               {"active_tasks", queue_.pending() + queue_.processing()},
               {"total_processed", metrics_.verdicts()},
               {"uptime", uptime_.seconds()}};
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
  return {200, metrics_.text(queue_.pending(), queue_.processing()), "text/plain; version=0.0.4"};
}

}  // namespace kw
