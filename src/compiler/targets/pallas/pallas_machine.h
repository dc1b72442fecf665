#pragma once

#include <memory>

#include "compiler/target_machine.h"

namespace kw {

/// Pallas for a JAX task, on a GPU or a TPU.
std::unique_ptr<TargetMachine> pallas_machine(const SourceGraph& source, const Chip& chip);

}  // namespace kw
