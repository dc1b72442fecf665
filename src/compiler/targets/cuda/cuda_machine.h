#pragma once

#include <memory>

#include "compiler/target_machine.h"

namespace kw {

/// The strategy of a contraction that runs in a template.
inline constexpr std::string_view kCudaStrategy = "cuda";

enum class CudaUse { WhereFaster, Everywhere };

bool has_templates(const Chip& chip);

/// The templates of src/kernels, with Triton for the rest. Throws a UserError for a chip that has none.
std::unique_ptr<TargetMachine> cuda_machine(const Chip& chip, CudaUse use);

}  // namespace kw
