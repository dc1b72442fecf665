#pragma once

#include "hardware/chip.h"
#include "judge/core/judging.h"

namespace kw {

/// On an NPU, the last so many calls are the timed ones.
inline constexpr int npu_timed_calls = 5;

/// A worker that runs the makers' compiler and profiler.
Worker start_ascend_tools(Judging& judging);

/// Puts both sides' times in the verdict, from msprof's tables. Says why nothing was timed; empty if it was.
std::string read_profiles(Judging& judging, const Chip& chip);

}  // namespace kw
