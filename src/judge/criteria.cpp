#include "judge/criteria.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "base/error.h"

namespace kw {
namespace {

constexpr double mean_multiple = 2;
constexpr double worst_multiple = 4;
// The mean of so few errors is as erratic as the worst.
constexpr int64_t few_elements = 16;
constexpr double half_precision_epsilon = 1e-4;

}  // namespace

size_t tolerance_index(Rules rules, double epsilon) {
  return rules == Rules::kernelgym || epsilon > half_precision_epsilon ? 1 : 0;
}

ErrorSize limit_for(const Measurement& output, const Standard& standard) {
  if (output.epsilon == 0) return {};
  if (standard.rules != Rules::strict) {
    const double tolerance = fixed_tolerances[tolerance_index(standard.rules, output.epsilon)];
    return {tolerance * (1 + output.scale.mean), tolerance * (1 + output.scale.worst)};
  }
  const double epsilon = std::max(output.epsilon, standard.min_epsilon);
  // Subnormal float32 numbers have no relative precision, and GPU code commonly flushes them.
  const double underflow = output.epsilon < FLT_EPSILON ? 0 : FLT_MIN;
  return {(output.elements < few_elements ? worst_multiple : mean_multiple) *
              std::max({output.reference.mean, epsilon * output.scale.mean, underflow}),
          worst_multiple * std::max({output.reference.worst, epsilon * output.scale.worst, underflow})};
}

std::string fault_in(const Measurement& output, const Standard& standard) {
  const Difference& difference = output.difference;
  if (difference.unlike_nonfinite > 0) {
    return fmt::format("{} of {} elements are NaN or infinite on one side only", difference.unlike_nonfinite,
                       output.elements);
  }
  if (output.epsilon == 0) {
    const int64_t count =
        output.unexcused.value_or(std::llround(difference.size.mean * static_cast<double>(output.elements)));
    return count == 0 ? "" : fmt::format("{} of {} elements differ", count, output.elements);
  }
  if (standard.rules != Rules::strict) {
    const size_t index = tolerance_index(standard.rules, output.epsilon);
    if (difference.outside.at(index) == 0) return "";
    return fmt::format("{} of {} elements are outside allclose at {:g} (largest difference {:.2g})",
                       difference.outside[index], output.elements, fixed_tolerances[index], difference.size.worst);
  }
  const ErrorSize limit = limit_for(output, standard);
  if (output.candidate.worst > limit.worst) {
    return fmt::format("its worst error is {:.2g}, and the limit {:.2g}", output.candidate.worst, limit.worst);
  }
  if (output.candidate.mean > limit.mean) {
    return fmt::format("its mean error is {:.2g}, and the limit {:.2g}", output.candidate.mean, limit.mean);
  }
  // This covers rows that have no truth. The row with the largest difference always has one.
  if (const double allowed = 2 * (limit.mean + output.reference.mean); difference.size.mean > allowed) {
    return fmt::format("its mean difference from the reference is {:.2g}, and the limit {:.2g}", difference.size.mean,
                       allowed);
  }
  return "";
}

bool constant_passes(const Measurement& output, const Standard& standard) {
  if (!output.constant) return false;
  Measurement constant = output;
  constant.difference = *output.constant;
  constant.candidate = output.constant->size;
  constant.unexcused.reset();
  return fault_in(constant, standard).empty();
}

bool is_only_rounding(const Measurement& output) {
  return output.epsilon > 0 && output.scale.worst <= worst_multiple * output.reference.worst;
}

bool same_distribution(const std::vector<std::vector<double>>& distances) {
  const size_t count = distances.size();
  ensure(count % 2 == 0 && count <= 20, "draws come in pairs, and few enough to try every split");
  const auto between = [&](unsigned group) {
    double total = 0;
    for (size_t i = 0; i < count; ++i) {
      for (size_t j = 0; j < i; ++j) total += ((group >> i ^ group >> j) & 1U) != 0 ? distances[i].at(j) : 0;
    }
    return total;
  };
  const unsigned candidates = 0x55555555U & ((1U << count) - 1);
  const double observed = between(candidates);
  for (unsigned group = 1; group < 1U << count; group += 2) {
    const bool is_other_half = group != candidates && static_cast<size_t>(std::popcount(group)) == count / 2;
    if (is_other_half && between(group) >= observed) return true;
  }
  return false;
}

Estimate estimate_median(std::vector<double> values) {
  ensure(!values.empty(), "a median needs values");
  std::sort(values.begin(), values.end());
  const size_t count = values.size();
  size_t outer = 0;
  double term = std::pow(0.5, count);
  for (double tail = term; outer + 1 < (count + 1) / 2; ++outer) {
    term *= static_cast<double>(count - outer) / static_cast<double>(outer + 1);
    if ((tail += term) > 0.025) break;
  }
  return {(values[(count - 1) / 2] + values[count / 2]) / 2, {values[outer], values[count - 1 - outer]}};
}

}  // namespace kw
