#pragma once

#include <optional>
#include <string>
#include <vector>

#include "judge/criteria.h"
#include "judge/verdict.h"

// From evidence to a cause and a fix.
namespace kw {

/// Where the wrong elements of an output lie.
struct WrongPattern {
  struct Axis {
    int64_t extent = 0;
    int64_t first = 0;
    int64_t last = 0;
    int64_t count = 0;  ///< of indices along this axis at which something is wrong
  };

  int64_t count = 0;
  std::vector<Axis> axes;
  int64_t first = 0;  ///< flat index
  std::string got;
  std::string wanted;
  double unwritten_share = 0;  ///< of the wrong elements, those that still hold the allocator's poison
  double nonfinite_share = 0;
  bool transposed = false;
};

/// An exception's text, or the output of Triton, nvcc, ptxas, ncu or compute-sanitizer. `line` is where it was raised.
std::vector<Diagnosis> diagnose_log(const std::string& text, std::optional<int> line = std::nullopt);

/// compute-sanitizer's report. The line is the kernel's own, from its debug information.
std::vector<Diagnosis> diagnose_sanitizer(const std::string& text);

/// What makes a kernel slow, from the compiler's figures and the counters.
std::vector<Diagnosis> diagnose_kernel(const KernelProfile& kernel);

/// What makes an output wrong. There is no pattern when only the mean error is too large.
std::vector<Diagnosis> diagnose_output(const Measurement& output, const std::optional<WrongPattern>& pattern);

}  // namespace kw
