#pragma once

#include "compiler/compiler.h"

namespace kw {

/// Throws a UserError unless a task of this framework can become kernels in `target` for `chip`.
void check_framework(const SourceGraph& source, Target target, const Chip& chip);

/// For the JAX tasks that are not planned as a GPU's kernels: those left whole to JAX, and those for a TPU.
std::optional<Compilation> compile_without_schedules(const SourceGraph& source, const Chip& chip,
                                                     const Choices& choices);

}  // namespace kw
