#pragma once

#include <string>

#include "compiler/ir/graph.h"

// Triton-Ascend's libdevice moves between releases, and has no exact expm1, asin or fmod. So what Triton's core
// language lacks is spelled out, in float32, in the emitted file.
namespace kw {

/// The function that computes `op` on an NPU; empty where it is a GPU's.
std::string ascend_function(Op op);

/// The definitions of those that `code` calls.
std::string ascend_functions(const std::string& code);

}  // namespace kw
