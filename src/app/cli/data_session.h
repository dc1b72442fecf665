#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "app/session/session.h"
#include "data/answers.h"
#include "data/hearing.h"
#include "data/tasks/task_facts.h"

namespace kw {

/// What the commands on datasets work with. Workers start only when they are first needed. Thread-safe.
class DataSession {
 public:
  explicit DataSession(const Settings& settings);

  Archive& archive() { return archive_; }
  const DataContext& context() const { return context_; }

  /// Empty if there is no GPU, or it is not in the table of chips.
  std::string local_chip();
  /// Hearings at once that keep the machine busy.
  int judging_jobs();
  Hear hear();
  /// Runs requests on the GPUs, or on the cluster.
  Session& session() { return session(/*without_gpu=*/false); }
  AnswerBook& answers() { return answers_; }

  /// Frees the GPU of their workers. Nothing may be using them; `session` starts another.
  void end_sessions();

 private:
  Session& session(bool without_gpu);

  const Settings& settings_;
  Archive archive_;
  DataContext context_;
  AnswerBook answers_{context_, hear(), [this] { return judging_jobs(); }};
  std::mutex mutex_;
  std::unique_ptr<ForkServer> observers_;
  std::unique_ptr<Session> local_;
  std::unique_ptr<Session> interpreting_;
};

}  // namespace kw
