#pragma once

#include <memory>

#include "judge/options.h"
#include "judge/process/worker.h"
#include "judge/verdict.h"

namespace kw {

/// Judges candidates, any number at once from different threads. Keep one for many: it has workers ready.
class Judge {
 public:
  explicit Judge(ForkServer& server);
  ~Judge();

  /// Whatever the task and the candidate do, the result is a verdict. `candidate` may be a model's whole reply.
  Verdict judge(const Task& task, const Source& candidate, const JudgeOptions& options = {});

  /// Starts the workers for a judging with `uses_tuners_cache`, which is to come soon.
  void expect_tuned_candidate(const Task& task, const JudgeOptions& options);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kw
