#pragma once

#include <optional>
#include <string>
#include <vector>

#include "judge/verdict.h"

// From evidence to a cause and a fix.
namespace kw {

/// An exception's text, or the output of Triton, nvcc, ptxas, ncu or compute-sanitizer. `line` is where it was raised.
std::vector<Diagnosis> diagnose_log(const std::string& text, std::optional<int> line = std::nullopt);

/// compute-sanitizer's report. The line is the kernel's own, from its debug information.
std::vector<Diagnosis> diagnose_sanitizer(const std::string& text);

/// What makes a kernel slow, from the compiler's figures and the counters.
std::vector<Diagnosis> diagnose_kernel(const KernelProfile& kernel);

/// Of a candidate that is right, but not by its own kernels. `launches` are of those, in one call.
Diagnosis diagnose_decoy(const Verdict& verdict, int launches, bool only_copies);

/// Whether a diagnosis of this kind is of a wrong output or a stray access.
bool describes_wrong_output(std::string_view kind);

}  // namespace kw
