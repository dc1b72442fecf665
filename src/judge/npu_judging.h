#pragma once

#include "hardware/chip.h"
#include "judge/judging.h"

// The stages that differ when the chip is an Ascend NPU.
namespace kw {

/// Null unless the candidate is judged for an NPU.
const Chip* npu_of(const Judging& judging);
/// Whether it also runs on one.
bool runs_on_npu(const Judging& judging);

/// Readies the candidate's worker for `load`: one that runs it on the NPU, or one that pretends to have an NPU and has
/// traced the candidate's launches on fake tensors, at sizes of any bulk. Throws WorkerFailure.
void prepare_for_npu(Judging& judging);

/// Without an NPU, throws a Ruling if a launch that is new since the last call is past the chip's limits.
void check_npu_limits(Judging& judging);

/// The last stage, for a candidate that is right. On an NPU it reads the times and the diagnosis from msprof.
Ruling conclude_for_npu(Judging& judging);

/// On an NPU, the last so many calls are the timed ones.
inline constexpr int npu_timed_calls = 5;

}  // namespace kw
