#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "app/outcome.h"
#include "app/settings.h"
#include "store/job_queue.h"

namespace kw {

struct Reply {
  int status = 200;
  std::string body;
  std::string type = "application/json";
};

/// What the server does, without its sockets. Routes throw a UserError for a bad request.
class Service {
 public:
  using Judging = std::function<Outcome(const Request&)>;
  enum class Dialect { kernelgym, workflow, v1 };

  /// `defaults` gives KernelGYM's routes their rules, and every request that names none its chip.
  Service(JobQueue& queue, ServeSettings settings, Request defaults, Judging judging, nlohmann::ordered_json facts);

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
  Reply look_up(Dialect dialect, const std::string& id, double wait_s, bool needs_result = false);
  Reply cancel(Dialect dialect, const std::string& id);
  Reply health() const;
  Reply queue_status() const;
  Reply workers_status() const;
  Reply metrics() const;

 private:
  struct Submission;
  Submission submission_from(Dialect dialect, const nlohmann::ordered_json& json) const;
  /// The refusal, if the job is not in the queue afterwards.
  std::optional<Reply> admit(const Submission& submission);
  std::string result_of(const Job& job);

  JobQueue& queue_;
  ServeSettings settings_;
  Request defaults_;
  Judging judging_;
  nlohmann::ordered_json facts_;
  std::atomic<bool> draining_ = false;

  mutable std::mutex mutex_;  ///< of what follows
  std::string breakdown_;
  std::map<std::string, int64_t> verdicts_;
  int64_t accepted_ = 0;
  int64_t refused_ = 0;
  double judging_s_ = 0;
};

Reply error_reply(int status, const std::string& message);

}  // namespace kw
