#pragma once

#include <functional>

#include "compiler/tile/launches.h"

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

/// The imports, and the launcher and headers, that `code` needs: empty if it has no CUDA C++.
std::string cuda_imports(const std::string& code);
std::string cuda_support(const std::string& code);
/// The text of the headers that `code` includes, which ends a file.
std::string cuda_headers(const std::string& code);

}  // namespace kw
