#pragma once

#include <memory>

#include "compiler/compiler.h"
#include "compiler/target_machine.h"

namespace kw {

/// The decision between Pallas's back ends for a GPU. The caller takes it, as only it knows which of them JAX has.
inline constexpr const char* kPallasBackEnd = "back_end";
inline constexpr const char* kMosaicGpu = "mosaic";

/// Pallas kernels for a JAX task, on a GPU or a TPU.
std::unique_ptr<TargetMachine> pallas_machine(const SourceGraph& source, const Chip& chip, const Choices& choices);

}  // namespace kw
