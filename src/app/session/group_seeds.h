#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "base/wall_clock.h"
#include "store/rollout.h"

namespace kw {

/// Gives the samples that are compared with each other the same inputs. Each turn has a seed of its own, since feedback
/// quotes values, and a seed lapses, since a trainer may use a group's name again. Thread-safe.
class GroupSeeds {
 public:
  explicit GroupSeeds(double lifetime_s = 3600) : lifetime_s_(lifetime_s) {}

  uint64_t seed_for(const Rollout& rollout, const std::string& task, int turn);

 private:
  double lifetime_s_;
  std::mutex mutex_;
  std::map<std::string, uint64_t> seeds_;
  std::deque<std::pair<std::string, WallClock>> ages_;  ///< the oldest first
};

}  // namespace kw
