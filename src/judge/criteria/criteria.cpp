#include "judge/criteria/criteria.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "base/error.h"
#include "base/plural.h"

namespace kw {
namespace {

// The mean of so few errors is as erratic as the worst.
constexpr int64_t few_elements = 16;
constexpr double half_precision_epsilon = 1e-4;

// `allclose` passes zeros for an output that is small enough, so these shares of the output's size are limits too.
constexpr ErrorSize most_of_size = {0.03, 0.1};
constexpr double strays_allowed = 8;
constexpr double most_steps_off = 2;

/// "3 of 8 elements are"
std::string share_of(const Measurement& output, int64_t count, std::string_view one_does, std::string_view many_do) {
  return fmt::format("{} of {} {}", count, counted(output.elements, "element"), count == 1 ? one_does : many_do);
}

size_t tolerance_index(Rules rules, double epsilon) {
  return rules == Rules::kernelgym || epsilon > half_precision_epsilon ? 1 : 0;
}

ErrorSize limit_from(const Measurement& output, const ErrorSize& own_error, double epsilon) {
  // Subnormal float32 numbers have no relative precision, and GPU code commonly flushes them.
  const double underflow = output.epsilon < FLT_EPSILON ? 0 : FLT_MIN;
  epsilon = std::max(output.epsilon, epsilon);
  return {(output.elements < few_elements ? worst_multiple : mean_multiple) *
              std::max({own_error.mean, epsilon * output.scale.mean, underflow}),
          worst_multiple * std::max({own_error.worst, epsilon * output.scale.worst, underflow})};
}

std::string fault_under_strict(const Measurement& output, const Standard& standard) {
  const ErrorSize limit = limit_from(output, output.reference, standard.min_epsilon);
  if (output.candidate.worst > limit.worst) {
    return fmt::format("its worst error is {:.2g}, and the limit {:.2g}", output.candidate.worst, limit.worst);
  }
  if (output.candidate.mean > limit.mean) {
    return fmt::format("its mean error is {:.2g}, and the limit {:.2g}", output.candidate.mean, limit.mean);
  }
  // This covers rows that have no truth. The row with the largest difference always has one.
  const double difference = output.difference.size.mean;
  if (const double allowed = 2 * (limit.mean + output.reference.mean); difference > allowed) {
    return fmt::format("its mean difference from the reference is {:.2g}, and the limit {:.2g}", difference, allowed);
  }
  return "";
}

bool is_noise(const Measurement& output) {
  return output.scale.worst <= worst_multiple * std::max({output.reference.worst, output.stray.worst, double{FLT_MIN}});
}

std::string fault_in_size(const Measurement& output) {
  const ErrorSize& difference = output.difference.size;
  const ErrorSize own = larger_of(output.reference, output.stray);
  const bool is_near =
      difference.mean <= std::max(most_of_size.mean * output.scale.mean, strays_allowed * own.mean) &&
      difference.worst <= std::max(most_of_size.worst * output.scale.worst, strays_allowed * own.worst);
  if (is_near || is_noise(output)) return "";
  return fmt::format("it differs by {:.2g} in the mean and by up to {:.2g}, where the values are only about {:.2g}",
                     difference.mean, difference.worst, output.scale.mean);
}

/// A small step of an optimizer is within any tolerance of no step at all.
std::string fault_in_update(const Measurement& output) {
  if (!output.update || output.epsilon == 0 || is_noise(output)) return "";
  const ErrorSize& change = output.update->change;
  const double least_change = worst_multiple * FLT_EPSILON * output.scale.worst;
  // The exact step may be zero, as a running mean's is after a batch that an earlier norm has centred.
  const bool is_own_error = output.candidate.worst <= least_change && change.worst <= 2 * output.reference.worst;
  if (output.update->is_untouched && change.worst > least_change && !is_own_error)
    return "the reference updates it in place, and the candidate does not";
  const double rounding = worst_multiple * std::max(output.reference.mean, output.epsilon * output.scale.mean);
  if (change.mean <= rounding || output.difference.size.mean <= change.mean / 2) return "";
  return fmt::format("the reference changes it by {:.2g} in the mean, and the candidate's is {:.2g} away from that",
                     change.mean, output.difference.size.mean);
}

std::string fault_in_kind(const Measurement& output, std::optional<int64_t> unexcused) {
  const Difference& difference = output.difference;
  if (difference.unlike_nonfinite > 0) {
    return fmt::format("{} NaN or infinite on one side only",
                       share_of(output, difference.unlike_nonfinite, "is", "are"));
  }
  const int64_t count = unexcused.value_or(std::llround(difference.size.mean * static_cast<double>(output.elements)));
  return output.epsilon > 0 || count == 0 ? "" : share_of(output, count, "differs", "differ");
}

/// Integers that come from rounding, as in a quantisation in half precision, are often one off in the reference too.
bool rounds_as_well(const Measurement& output) {
  const auto is_step = [](const ErrorSize& error) { return error.worst > 0 && error.worst <= most_steps_off; };
  const double most = mean_multiple * output.reference.mean;
  return output.epsilon == 0 && is_step(output.reference) && is_step(output.candidate) &&
         output.candidate.mean <= most && output.difference.size.mean <= 2 * most;
}

bool is_left_out_of_place(const Measurement& output, const Standard& standard) {
  return standard.rules != Rules::strict && output.update && output.update->is_activation &&
         output.update->is_untouched;
}

}  // namespace

ErrorSize larger_of(const ErrorSize& first, const ErrorSize& second) {
  return {std::max(first.mean, second.mean), std::max(first.worst, second.worst)};
}

ErrorSize limit_for(const Measurement& output, const Standard& standard) {
  if (output.epsilon == 0) return {};
  if (standard.rules == Rules::strict) return limit_from(output, output.reference, standard.min_epsilon);
  const double tolerance = fixed_tolerances[tolerance_index(standard.rules, output.epsilon)];
  return {tolerance * (1 + output.scale.mean), tolerance * (1 + output.scale.worst)};
}

std::string fault_under_allclose(const Measurement& output, Rules rules) {
  if (std::string fault = fault_in_kind(output, std::nullopt); !fault.empty() || output.epsilon == 0) return fault;
  const size_t index = tolerance_index(rules, output.epsilon);
  const Difference& difference = output.difference;
  if (difference.outside.at(index) == 0) return "";
  return fmt::format("{} outside allclose at {:g} (largest difference {:.2g})",
                     share_of(output, difference.outside[index], "is", "are"), fixed_tolerances[index],
                     difference.size.worst);
}

std::string fault_in(const Measurement& output, const Standard& standard) {
  if (is_left_out_of_place(output, standard) || rounds_as_well(output)) return "";
  if (std::string fault = fault_in_kind(output, output.unexcused); !fault.empty() || output.epsilon == 0) return fault;
  if (std::string fault = fault_in_update(output); !fault.empty()) return fault;
  const ErrorSize& difference = output.difference.size;
  const ErrorSize lenient = limit_from(output, output.stray, standard.leeway);
  if (standard.is_lenient && difference.mean <= lenient.mean && difference.worst <= lenient.worst) return "";
  if (standard.rules == Rules::strict) return fault_under_strict(output, standard);
  // KernelGYM's rules are meant to be the looser ones, even where the reference's own error is past their tolerance.
  if (standard.rules == Rules::kernelgym && standard.has_truth && fault_under_strict(output, standard).empty())
    return "";
  const std::string fault = fault_under_allclose(output, standard.rules);
  return fault.empty() ? fault_in_size(output) : fault;
}

ErrorSize usual_difference(const Measurement& output, const Standard& standard) {
  if (is_left_out_of_place(output, standard)) return {DBL_MAX, DBL_MAX};
  if (output.epsilon == 0) return {};
  const ErrorSize seen = {1.5 * output.difference.size.mean, 1.5 * output.difference.size.worst};
  if (standard.rules != Rules::strict) return larger_of(seen, limit_from(output, {}, standard.leeway / 2));
  const ErrorSize limit = limit_for(output, standard);
  return larger_of(seen, {1.5 * (limit.mean + output.reference.mean), 1.5 * (limit.worst + output.reference.worst)});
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
