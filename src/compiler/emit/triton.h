#pragma once

#include "compiler/ir/tile.h"

namespace kw {

/// A tile program as a `@triton.jit` function whose parameters are the program's buffers.
std::string triton_kernel(const tile::Program& program, const std::string& name, const std::string& purpose);

}  // namespace kw
