#pragma once

#include <functional>

#include "compiler/host/definitions.h"
#include "compiler/tiler/launches.h"

namespace kw {

/// One way to run a kernel in CUDA C++: a template of src/kernels, with a prologue and an epilogue written for it.
struct CudaSchedule {
  std::string name;  ///< starts with "cuda"
  double estimated_seconds = 0;
  std::function<CudaCall(const std::string& kernel_name)> write;
  bool is_favourite = false;  ///< over Triton, where that can run the kernel too
};

/// Empty unless a template fits; the likeliest to be fastest first. They refer to the arguments. Elementwise kernels
/// are offered only if they pair a tensor's elements, as RoPE does, or if `wants_all`.
std::vector<CudaSchedule> cuda_schedules(const Graph& graph, const Kernel& kernel, const Names& names, const Chip& chip,
                                         bool wants_all);

/// The Python that defines a call's kernel.
std::string cuda_definition(const CudaKernel& kernel);

/// What `code` uses of kernelwright/cuda_launch.py and cuda_attention.py.
CopiedPython cuda_support(const std::string& code);
/// The text of the headers that `code` includes, which ends a file.
std::string cuda_headers(const std::string& code);

}  // namespace kw
