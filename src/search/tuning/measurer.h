#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/wall_clock.h"
#include "search/tuning/tuner.h"

namespace kw {

/// Gives the tuner times: from the cache where they are known, else from the timer, and then it records them.
class Measurer {
 public:
  Measurer(const SearchSpace& space, Timer& timer, TuningCache& cache, const TuningJob& job)
      : space_(space), timer_(timer), cache_(cache), job_(job) {}

  bool out_of_time(double share = 1) const { return clock_.seconds() >= share * job_.limits.budget_s; }

  /// Fills in each variant's reading. A step whose schedule does not compile moves on to its next.
  void time_variants(std::vector<Variant>& variants);

  /// Times the variants again, side by side, and keeps the faster reading of each. If every time so far came from the
  /// cache, so did an earlier run's run-off, and this does nothing.
  void run_off(const std::vector<Variant*>& finalists);

  /// The fastest schedule of each of `steps` of the variant, by Step::key. Steps with no time are left out.
  std::map<std::string, std::string> best_schedules(const Variant& variant, const std::vector<Step>& steps);

 private:
  using TrialKey = std::pair<std::string, std::string>;  // Step::key and schedule

  TuningKey key_of(const Variant& variant) const;
  std::optional<Reading> known(const Trial& trial) const;
  void record(const Trial& trial, const Reading& reading);
  void build(const std::vector<Trial>& trials, bool bounded);
  bool replace_broken_schedules(Variant& variant);
  void time_forwards(const std::vector<Variant*>& variants);
  void time_trials(const Compilation& compilation, const std::vector<Trial>& trials);

  const SearchSpace& space_;
  Timer& timer_;
  TuningCache& cache_;
  const TuningJob& job_;
  WallClock clock_;
  bool has_timed_a_forward_ = false;
  std::map<TrialKey, std::string> build_errors_;  ///< of every trial built so far: empty if it compiled
};

}  // namespace kw
