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

/// Of an argument or a buffer that the reference changes in place.
struct StateChange {
  ErrorSize change;            ///< that the reference makes
  bool is_untouched = false;   ///< by the candidate
  bool is_activation = false;  ///< the change is that of a layer with `inplace=True`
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
  ErrorSize stray;                   ///< how far the reference moves if inputs and weights do by the standard's leeway
  std::optional<int64_t> unexcused;  ///< integers that differ though they are no near-tie, once that is known
  bool is_returned = true;
  std::optional<StateChange> update;
};

ErrorSize larger_of(const ErrorSize& first, const ErrorSize& second);

inline constexpr double mean_multiple = 2;
inline constexpr double worst_multiple = 4;
inline constexpr std::array fixed_tolerances = {1e-4, 1e-2};

struct Standard {
  Rules rules = Rules::strict;
  double min_epsilon = 0;  ///< above the dtype's, when the work may be done in less precision or the truth is rough
  bool has_truth = false;
  double leeway = 0;        ///< a relative error in inputs and weights, such as TF32's
  bool is_lenient = false;  ///< an error that the leeway accounts for is no fault
};

/// Strict rules allow 2 times in the mean, and 4 times in the worst element, the larger of the reference's own error
/// and epsilon times the output's size. Under the others this is the tolerance at the output's size, for the report.
ErrorSize limit_for(const Measurement& output, const Standard& standard);

/// Why the output is wrong; empty if it is right.
std::string fault_in(const Measurement& output, const Standard& standard);

/// The same by KernelBench's or KernelGYM's own check alone.
std::string fault_under_allclose(const Measurement& output, Rules rules);

/// How far from the reference's own output a candidate that was right here may be in later calls without a closer look.
ErrorSize usual_difference(const Measurement& output, const Standard& standard);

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
