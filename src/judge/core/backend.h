#pragma once

#include "judge/core/judging.h"

namespace kw {

/// Where judging differs between PyTorch, JAX and Ascend. The trials, the criteria and the timing are the same for all.
/// The functions are in the order of their calls. Those that take a Judging may throw a Ruling or a Retry.
class Backend {
 public:
  struct Traits {
    std::string_view device = "GPU";      ///< the kind that candidates are written for
    bool has_other_device = false;        ///< the candidate runs on an accelerator that is no GPU
    bool checks_without_running = false;  ///< kernels are checked at sizes that cannot be run
    bool tries_configurations = true;     ///< of an autotuner
    bool runs_candidates_code = true;     ///< in each call, which can therefore remember the last
    int untimed_calls = 1;                ///< that end a judging without a GPU
  };

  explicit Backend(Traits of) : traits(of) {}
  virtual ~Backend() = default;

  /// Why this machine can judge no candidate; empty if it can.
  virtual std::string obstacle(const Machine& /*machine*/) const { return ""; }

  /// Before each attempt.
  virtual void adapt(Machine& /*machine*/, JudgeOptions& /*options*/, Lessons& /*lessons*/) const {}

  /// Judgings with the same `key` may share the reference's worker, unless that is empty.
  virtual WorkerPair start_workers(Judging& judging, const std::string& key) const = 0;

  /// What the reference's worker needs before it is prepared.
  virtual void describe_task(Judging& /*judging*/) const {}

  /// What can be found of the candidate before it is loaded.
  virtual void inspect_candidate(Judging& /*judging*/) const {}

  /// Readies the candidate's worker for loading, beside the reference's work. Throws WorkerFailure.
  virtual void ready_candidate(Judging& /*judging*/) const {}

  /// Holds the launches that are new since the last call against the chip's limits.
  virtual void check_launches(Judging& /*judging*/) const {}

  /// Compiles what can be compiled only beside the device, once the task has its memory.
  virtual void compile_on_device(Judging& /*judging*/) const {}

  /// After the timed rounds on a GPU.
  virtual void finish_timing(Judging& /*judging*/) const {}

  /// Puts the kernels of the last checked call in the verdict.
  virtual void list_kernels(Judging& judging) const = 0;

  /// The last stage, for a candidate that is right by its own kernels. Gives the verdict's message.
  virtual std::string conclude(Judging& judging) const = 0;

  /// As `list_kernels`, once that call has raised or been found wrong.
  virtual void list_failed_kernels(Judging& judging) const { list_kernels(judging); }

  /// Puts advice in the words of the candidate's language.
  virtual void reword(Diagnosis& /*diagnosis*/) const {}

  const Traits traits;
};

}  // namespace kw
