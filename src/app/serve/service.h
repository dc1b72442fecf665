#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "app/serve/metrics.h"
#include "app/session/session.h"
#include "base/error.h"
#include "base/wall_clock.h"
#include "store/job_queue.h"

namespace kw {

struct Reply {
  int status = 200;
  std::string body;
  std::string type = "application/json";
};

/// A request that is well formed, and is turned down with this HTTP status.
struct ServiceRefusal : UserError {
  ServiceRefusal(int http_status, const std::string& message) : UserError(message), status(http_status) {}
  int status;
};

/// What the server does, without its sockets. Routes throw a UserError for a bad request.
class Service {
 public:
  enum class Dialect { kernelgym, workflow, v1 };

  /// `defaults` gives KernelGYM's routes their rules, and every request that names none its chip.
  Service(JobQueue& queue, Session& session, ServeSettings settings, Request defaults, bool is_timed);

  /// Judges jobs until the service drains. Run it on as many threads as should judge at once.
  void work();
  /// Accepts and starts no more jobs.
  void drain();
  bool draining() const { return draining_; }
  /// Why the service drained by itself; empty if it did not.
  std::string breakdown() const;

  Reply submit(Dialect dialect, const std::string& body, double wait_s);
  /// KernelGYM's batch. One task that breaks the schema refuses them all.
  Reply submit_batch(const std::string& body, double wait_s);
  /// Takes and gives what /v1/jobs does, but waits for as long as the job takes. It replaces any job of that `id`.
  nlohmann::ordered_json complete(Action action, const std::string& id, const nlohmann::ordered_json& body);
  Reply look_up(Dialect dialect, const std::string& id, double wait_s, bool needs_result = false);
  Reply cancel(Dialect dialect, const std::string& id);
  Reply health() const;
  Reply queue_status() const;
  Reply workers_status() const;
  Reply metrics() const;

 private:
  struct Submission;
  Submission submission_from(Dialect dialect, const nlohmann::ordered_json& json) const;
  void admit(const Submission& submission);
  Outcome try_job(const Job& job);
  Outcome outcome_for(const Job& job);
  std::string result_of(const Job& job);

  JobQueue& queue_;
  Session& session_;
  ServeSettings settings_;
  Request defaults_;
  nlohmann::ordered_json facts_;
  WallClock uptime_;
  Metrics metrics_;
  std::atomic<bool> draining_ = false;

  mutable std::mutex mutex_;  ///< of what follows
  std::string breakdown_;
};

Reply error_reply(int status, const std::string& message);

/// One that nobody can guess.
std::string new_id();

}  // namespace kw
