#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "judge/verdict.h"

// Reads what NVIDIA's tools and PyTorch's dispatcher say about kernels.
namespace kw {

/// The Nsight Compute metrics that diagnosis uses, separated by commas.
std::string_view ncu_metrics();

/// As `read_ncu`, but empty where that gives nothing or throws.
std::vector<KernelProfile> parse_ncu(const std::string& text);

/// One entry, with registers and spills, for each function in the output of `ptxas -v`.
std::vector<KernelProfile> parse_ptxas(const std::string& text);

/// "void ns::scale<float>(float*)" gives "scale".
std::string base_name(std::string_view kernel);

/// The line of `source` that defines the kernel with this traced name; none for a library's kernel.
std::optional<int> line_defining(std::string_view kernel, const std::string& source);

/// None unless `source` has exactly one.
std::optional<int> line_of_only_cuda_kernel(const std::string& source);

/// nvcc follows an error with the line that it is about. Its number in `source`, of which nvcc saw only a string.
std::optional<int> line_quoted_after(const std::string& error, const std::string& log, const std::string& source);

/// Whether a failure with this log and traceback is Triton's, ptxas's, nvcc's or Pallas's refusal of a kernel.
bool is_compile_failure(std::string_view text);

/// The operators that compute, as opposed to allocating, filling or copying.
std::vector<std::string> library_calls_among(std::vector<std::string> operators);

}  // namespace kw
