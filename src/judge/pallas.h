#pragma once

#include "judge/judging.h"

// Where judging a JAX task differs from judging a PyTorch one. The trials, the criteria and the timing are the same.
namespace kw {

/// Takes the GPU out of `machine` where the candidate is to be interpreted, and makes `jax.jit` the one peer.
void adapt_to_jax(Machine& machine, JudgeOptions& options, const Lessons& lessons);

WorkerPair start_jax_workers(Judging& judging);

/// The first stage. Traces both sides at the task's full size, lowers the candidate for its chip, and checks its
/// blocks.
void check_pallas_candidate(Judging& judging);

/// Adds the candidate's kernels, library calls, jaxpr and StableHLO to the verdict.
void list_pallas_kernels(Judging& judging);

std::string jax_pass_message(const Judging& judging);

}  // namespace kw
