#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

/// What the forms of Hopper's templates assume of it. A form is one set of the choices that a template leaves open.
/// Elements are named as in numbers.cuh: "float", "Half", "BFloat16" or "Float8".
namespace kw::sm90 {

inline constexpr int kWarpgroup = 128;
/// The shared memory that a block can have.
inline constexpr int64_t kSharedBytes = 232448;
inline constexpr double kHertz = 1.6e9;
/// What one core gets of the memory's and of L2's bandwidth, while all are busy.
inline constexpr double kMemoryBytesPerCycle = 13;
inline constexpr double kCacheBytesPerCycle = 36;

inline int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

template <class Form>
std::vector<Form> fastest_first(std::vector<Form> forms) {
  std::stable_sort(forms.begin(), forms.end(), [](const Form& a, const Form& b) { return a.seconds < b.seconds; });
  return forms;
}

}  // namespace kw::sm90
