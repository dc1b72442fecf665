#pragma once

#include <memory>

#include "compiler/target_machine.h"

namespace kw {

/// Triton-Ascend, on an NPU with these limits.
std::unique_ptr<TargetMachine> ascend_machine(const Chip& chip, const NpuLimits& limits);

}  // namespace kw
