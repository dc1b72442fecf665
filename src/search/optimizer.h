#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/turnstile.h"
#include "compiler/compiler.h"
#include "judge/judge.h"
#include "search/capture.h"
#include "search/tuning/device_timer.h"
#include "search/tuning/tuner.h"

namespace kw {

struct OptimizeOptions {
  std::string chip;  ///< empty: this machine's
  Target target = Target::Fastest;
  CaptureOptions capture;
  TuningLimits limits;
  JudgeOptions judge;
  /// Nothing that is timed decides the plan, so that every run gives the same file.
  bool is_repeatable = false;
  /// Times the schedules in Triton's interpreter where there is no GPU. Its times mean nothing; it tests the tuner.
  bool tune_in_interpreter = false;
  std::function<void(const std::string&)> progress = [](const std::string&) {};
};

/// A plan of the compiler's that the judge did not pass: always a bug in Kernelwright.
struct Rejection {
  Compilation compilation;
  Verdict verdict;
};

struct Optimized {
  Verdict verdict;
  std::optional<Compilation> compilation;  ///< what `verdict` is about; absent if the task could not be captured
  std::vector<Variant> variants;           ///< that were timed, the fastest first
  std::vector<Rejection> rejections;
  std::vector<std::string> warnings;
  std::map<std::string, std::string> precisions;  ///< of the operators that are not at float32
  std::optional<double> graph_to_source_ms;       ///< processor time from the captured JSON to the emitted file
  std::map<std::string, double> seconds;          ///< wall time of each phase
};

bool blames_candidate(Status status);

/// The verdict on a task that could not be captured.
Verdict capture_verdict(const Task& task, const WorkerFailure& failure);

/// The main job: capture, observe precision, tune, judge the winner. Any number of threads may optimize at once.
class Optimizer {
 public:
  Optimizer(ForkServer& server, Judge& judge, TuningCache& cache, int timing_workers = 1)
      : server_(server), judge_(judge), cache_(cache), workshop_(server, timing_workers) {}

  Optimized optimize(const Task& task, const OptimizeOptions& options);

 private:
  class Run;

  ForkServer& server_;
  Judge& judge_;
  TuningCache& cache_;
  Workshop workshop_;
  /// A verdict's two CUDA contexts take device memory even while it waits, so only this many are in progress.
  Turnstile judging_{11};
  std::atomic<int> runs_ = 0;
};

}  // namespace kw
