#include "search/tuning/race.h"

#include <algorithm>
#include <limits>

#include "base/wall_clock.h"

namespace kw {

namespace {

constexpr double kClose = 1.3;
constexpr double kImprovement = 0.98;
constexpr double kResolutionMs = 0.003;
constexpr int kMostRounds = 12;
constexpr int kForgivingRounds = 2;
/// A contestant runs for about this long in each round.
constexpr double kTurnMs = 1.5;
constexpr double kMostRepeats = 6;

}  // namespace

void race(const std::vector<Contestant>& field, const RaceRules& rules) {
  const auto ms_of = [](const Contestant& it) { return it.ms->value_or(std::numeric_limits<double>::infinity()); };
  const WallClock clock;
  bool improved = false;
  for (int round = 0; round < kMostRounds; ++round) {
    if (!improved && round >= rules.fewest_rounds && clock.seconds() >= rules.shortest_s) return;
    improved = false;
    double best_ms = std::numeric_limits<double>::max();
    for (const Contestant& contestant : field) best_ms = std::min(best_ms, ms_of(contestant));
    for (const Contestant& contestant : field) {
      const double before_ms = ms_of(contestant);
      const double slack_ms = round < kForgivingRounds ? std::max(rules.slack_ms, rules.stall_ms) : rules.slack_ms;
      if (!*contestant.ms || before_ms > kClose * best_ms + slack_ms) continue;
      contestant.run(static_cast<int>(std::clamp(kTurnMs / before_ms, 1.0, kMostRepeats)));
      improved = improved || ms_of(contestant) < kImprovement * before_ms - kResolutionMs;
    }
  }
}

}  // namespace kw
