#pragma once

#include "compiler/targets/pallas/tpu_blocks.h"
#include "compiler/tiler/tiler.h"

namespace kw {

/// A step's kernel for a TPU, and the function that calls it.
std::string tpu_step_code(const Graph& graph, const Kernel& kernel, const TpuBlocks& blocks, const Names& names,
                          const std::string& name, const std::string& purpose, const TpuLimits& limits);

}  // namespace kw
