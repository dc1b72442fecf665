#pragma once

#include <functional>
#include <optional>
#include <vector>

namespace kw {

struct Contestant {
  const std::optional<double>* ms;       ///< its fastest run so far; empty once it has failed
  std::function<void(int repeats)> run;  ///< updates `ms`
};

struct RaceRules {
  double slack_ms = 0;  ///< a contestant this much further behind still counts as close
  int fewest_rounds = 1;
  double shortest_s = 0;
  double stall_ms = 0;  ///< the slack of the first rounds, for a first reading that the host held up
};

/// Runs those close to the best in turn, round after round, until none improves. Interference only ever adds time and
/// comes in bursts, so the fastest of runs that are spread out is the best estimate.
void race(const std::vector<Contestant>& field, const RaceRules& rules);

}  // namespace kw
