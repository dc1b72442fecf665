#include "data/formats/preferences.h"

#include <gmock/gmock.h>

#include "data/tasks/difficulty.h"

namespace kw {
namespace {

using testing::ElementsAre;
using testing::Pair;

Contender timed(int64_t attempt, double low, double high, const std::string& device = "h100") {
  return {attempt, std::to_string(attempt), false, true, (low + high) / 2, device, Interval{low, high}};
}

TEST(Preferences, FasterWinsOnlyBeyondTheNoiseAndOnOneDevice) {
  const std::vector contenders{timed(1, 2, 2.2),           timed(2, 1.7, 1.95),         timed(3, 1, 1.1),
                               timed(4, 0.5, 0.6, "a100"), Contender{5, "wrong", true}, Contender{6, "2", true}};
  EXPECT_THAT(preferences_among(contenders, [](int64_t) { return false; }), ElementsAre(Pair(0, 2), Pair(0, 4)));
  EXPECT_THAT(preferences_among(contenders, [](int64_t it) { return it == 1; }), ElementsAre(Pair(1, 2), Pair(1, 4)));
}

TEST(Difficulty, KeepsRisingAndRanksAHeavyOperatorOverAnyPointwiseChain) {
  EXPECT_GT(difficulty_of({"nn.Linear"}).score, difficulty_of(std::vector<std::string>(30, "torch.sin")).score);
  std::vector<std::string> operators;
  for (double before = 0; operators.size() < 12; before = difficulty_of(operators).score) {
    operators.emplace_back("nn.Conv2d");
    EXPECT_GT(difficulty_of(operators).score, before);
  }
  EXPECT_LT(difficulty_of(operators).score, 10);
}

}  // namespace
}  // namespace kw
