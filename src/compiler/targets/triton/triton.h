#pragma once

#include "compiler/ir/tile.h"
#include "hardware/chip.h"

namespace kw {

/// A tile program as a `@triton.jit` function whose parameters are the program's buffers. For an NPU it is in
/// Triton-Ascend's idiom: each core loops over its share of the grid. A check of an index cites `origin`, if there is
/// one.
std::string triton_kernel(const tile::Program& program, const std::string& name, const std::string& purpose,
                          const std::string& origin, const Chip& chip);

/// The statement, at one indent, that launches that function on the tensors named as its buffers.
std::string triton_launch(const tile::Program& program, const std::string& name, const Chip& chip);

}  // namespace kw
