#include "judge/criteria/criteria.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

namespace kw {
namespace {

using testing::HasSubstr;

Measurement with_errors(ErrorSize candidate, ErrorSize reference) {
  return {"output", 1000, 0x1p-23, {1, 2}, candidate, reference, {.outside = {0, 0}}};
}

TEST(Criteria, TheLimitIsAMultipleOfTheReferencesError) {
  EXPECT_EQ(fault_in(with_errors({1.9e-5, 3.9e-4}, {1e-5, 1e-4}), {}), "");
  EXPECT_THAT(fault_in(with_errors({2.1e-5, 1e-4}, {1e-5, 1e-4}), {}), HasSubstr("mean error"));
  EXPECT_THAT(fault_in(with_errors({1e-5, 4.1e-4}, {1e-5, 1e-4}), {}), HasSubstr("worst error"));
}

TEST(Criteria, ABufferMayStayOnlyIfItDoesInFloat64) {
  const auto left_alone = [](double exact_step, double references_step) {
    Measurement output = with_errors({exact_step, exact_step}, {1e-5, 1e-5});
    output.update = StateChange{.change = {references_step, references_step}, .is_untouched = true};
    return fault_in(output, {});
  };
  EXPECT_EQ(left_alone(1e-15, 1e-5), "");
  EXPECT_THAT(left_alone(5e-6, 1e-5), HasSubstr("updates it in place"));
  // As where float64 ran on other rows than the updated ones.
  EXPECT_THAT(left_alone(0, 1e-3), HasSubstr("updates it in place"));
}

TEST(Criteria, SubnormalOutputsMayBeFlushedToZero) {
  const auto zeros_for = [](double size) {
    return Measurement{"output", 1000, 0x1p-23, {size, size}, {size, size}, {}, {.outside = {0, 0}}};
  };
  EXPECT_EQ(fault_in(zeros_for(1e-39), {}), "");
  EXPECT_NE(fault_in(zeros_for(1e-36), {}), "");
}

TEST(Criteria, AnExactReferenceLeavesEpsilonOfTheOutputsSize) {
  EXPECT_EQ(fault_in(with_errors({2e-7, 9e-7}, {}), {}), "");
  EXPECT_NE(fault_in(with_errors({3e-7, 9e-7}, {}), {}), "");
}

TEST(Criteria, RowsWithoutATruthAreHeldToTheReference) {
  Measurement output = with_errors({}, {});
  output.difference.size = {1e-3, 1e-3};
  EXPECT_THAT(fault_in(output, {}), HasSubstr("difference from the reference"));
}

TEST(Criteria, FixedRulesPickTheirTolerance) {
  Measurement output = with_errors({}, {});
  output.difference.outside = {5, 0};
  EXPECT_THAT(fault_in(output, {Rules::kernelbench}), HasSubstr("5 of 1000"));
  EXPECT_EQ(fault_in(output, {Rules::kernelgym}), "");
  output.epsilon = 0x1p-10;
  EXPECT_EQ(fault_in(output, {Rules::kernelbench}), "");
}

TEST(Criteria, ZerosDoNotPassForAnOutputThatIsSmallerThanTheTolerance) {
  Measurement output{"output", 1000, 0x1p-23, {1e-3, 2e-3}, {}, {}, {{1e-3, 2e-3}, {0, 0}}};
  EXPECT_THAT(fault_in(output, {Rules::kernelgym}), HasSubstr("only about 0.001"));
  output.stray = {1e-3, 2e-3};
  EXPECT_EQ(fault_in(output, {Rules::kernelgym}), "");
}

TEST(Criteria, OnlyALenientStandardAllowsWhatItsLeewayAccountsFor) {
  Measurement output{"output", 1000, 0x1p-23, {10, 40}, {}, {}, {{0.01, 0.05}, {9, 9}}};
  EXPECT_THAT(fault_in(output, {.rules = Rules::kernelgym, .leeway = 0x1p-8}), HasSubstr("allclose"));
  const Standard lenient{.rules = Rules::kernelgym, .leeway = 0x1p-8, .is_lenient = true};
  EXPECT_EQ(fault_in(output, lenient), "");
  output.difference.size.worst = 1;
  EXPECT_NE(fault_in(output, lenient), "");
}

TEST(Criteria, AnUpdateIsHeldToItsOwnSize) {
  Measurement output{"argument p", 1000, 0x1p-23, {1, 4}, {}, {}, {{1e-3, 4e-3}, {0, 0}}};
  output.update = {.change = {1e-3, 4e-3}};
  EXPECT_THAT(fault_in(output, {Rules::kernelgym}), HasSubstr("changes it by 0.001"));
  output.difference.size = {1e-5, 4e-5};
  EXPECT_EQ(fault_in(output, {Rules::kernelgym}), "");
}

bool alike_when_shifted(double shift, std::mt19937& random) {
  std::vector<double> draws(16);
  for (size_t i = 0; i < draws.size(); ++i) draws[i] = std::normal_distribution<>(i % 2 == 0 ? shift : 0)(random);
  std::vector<std::vector<double>> distances(draws.size());
  for (size_t i = 0; i < draws.size(); ++i) {
    for (const double other : draws) distances[i].push_back(std::abs(draws[i] - other));
  }
  return same_distribution(distances);
}

TEST(Criteria, DistributionsDifferOnlyWhenTheDrawsSeparate) {
  std::mt19937 random(1);
  for (int i = 0; i < 50; ++i) EXPECT_TRUE(alike_when_shifted(0, random));
  EXPECT_FALSE(alike_when_shifted(10, random));
}

TEST(Criteria, TheMediansIntervalMatchesTheSignTestsTable) {
  for (const auto& [count, low, high] : {std::array{1, 1, 1}, {6, 1, 6}, {9, 2, 8}, {20, 6, 15}, {50, 18, 33}}) {
    std::vector<double> values(count);
    std::iota(values.rbegin(), values.rend(), 1);
    const Estimate estimate = estimate_median(values);
    EXPECT_EQ(estimate.median, (count + 1) / 2.0);
    EXPECT_EQ(estimate.interval.low, low);
    EXPECT_EQ(estimate.interval.high, high);
  }
}

}  // namespace
}  // namespace kw
