#pragma once

#include "judge/core/backend.h"

namespace kw {

/// JAX tasks, with Pallas kernels for a GPU or a TPU. The candidate is traced once, and only what was traced is run.
class JaxBackend final : public Backend {
 public:
  JaxBackend() : Backend({.checks_without_running = true, .runs_candidates_code = false}) {}

  std::string obstacle(const Machine& machine) const override;
  /// Takes the GPU out of `machine` where the candidate is to be interpreted, and makes `jax.jit` the one peer.
  void adapt(Machine& machine, JudgeOptions& options, Lessons& lessons) const override;
  WorkerPair start_workers(Judging& judging, const std::string& key) const override;
  void describe_task(Judging& judging) const override;
  /// Traces both sides at the task's full size, lowers the candidate for its chip, and checks its blocks.
  void inspect_candidate(Judging& judging) const override;
  void compile_on_device(Judging& judging) const override;
  void finish_timing(Judging& judging) const override;
  /// With the library calls, the jaxpr and the StableHLO.
  void list_kernels(Judging& judging) const override;
  std::string conclude(Judging& judging) const override;
  void reword(Diagnosis& diagnosis) const override;
};

}  // namespace kw
