#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "judge/options.h"
#include "judge/verdict.h"

// What counts as right. The reference's worker measures; these functions decide.
namespace kw {

/// Between some values and the reference's own, over all elements.
struct Difference {
  ErrorSize size;
  std::vector<int64_t> outside;  ///< elements that `allclose` refuses, for each of `fixed_tolerances`
  int64_t unlike_nonfinite = 0;  ///< elements where only one side is NaN or infinite
};

/// One output of one trial. Errors are against the truth, which may cover only some rows.
struct Measurement {
  std::string name;
  int64_t elements = 0;
  double epsilon = 0;  ///< of the output's dtype; 0 for integers
  ErrorSize scale;     ///< the truth's own size
  ErrorSize candidate;
  ErrorSize reference;
  Difference difference;
  std::optional<Difference> constant;  ///< as if the first trial's answer were given again
  std::optional<int64_t> unexcused;    ///< integers that differ though they are no near-tie, once that is known
};

inline constexpr std::array fixed_tolerances = {1e-4, 1e-2};

/// The index in `fixed_tolerances` that KernelBench or KernelGYM applies to an output.
size_t tolerance_index(Rules rules, double epsilon);

struct Standard {
  Rules rules = Rules::strict;
  double min_epsilon = 0;  ///< above the dtype's, when the work may be done in less precision or the truth is rough
};

/// Strict rules allow 2 times in the mean, and 4 times in the worst element, the larger of the reference's own error
/// and epsilon times the output's size. Under the others this is the tolerance at the output's size, for the report.
ErrorSize limit_for(const Measurement& output, const Standard& standard);

/// Why the output is wrong; empty if it is right.
std::string fault_in(const Measurement& output, const Standard& standard);

/// Whether a candidate that always returned the first trial's answer would pass on this output.
bool constant_passes(const Measurement& output, const Standard& standard);

/// Whether the output is zero but for rounding, so that its own size says nothing about how exact it can be.
bool is_only_rounding(const Measurement& output);

/// A permutation test on the distances between draws of a random output, of which the even ones are the candidate's.
/// False when no other split of the draws sets them as far apart: for 8 draws each, by chance once in 6,435.
bool same_distribution(const std::vector<std::vector<double>>& distances);

struct Estimate {
  double median = 0;
  Interval interval;
};

/// The median, with the 95% confidence interval that order statistics give (the whole range for up to 8 values).
Estimate estimate_median(std::vector<double> values);

}  // namespace kw
