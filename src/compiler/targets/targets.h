#pragma once

#include <memory>

#include "compiler/compiler.h"
#include "compiler/target_machine.h"

namespace kw {

/// Throws a UserError unless this task can become kernels in `choices.target` for the chip.
std::unique_ptr<TargetMachine> target_machine(const SourceGraph& source, const Chip& chip, const Choices& choices);

}  // namespace kw
