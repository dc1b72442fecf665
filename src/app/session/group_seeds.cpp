#include "app/session/group_seeds.h"

#include <nlohmann/json.hpp>
#include <random>

#include "base/digest.h"
#include "store/json_lines.h"

namespace kw {

uint64_t GroupSeeds::seed_for(const Rollout& rollout, const std::string& task, int turn) {
  const std::string key = json_line({rollout.run, rollout.step.value_or(-1), rollout.group, digest(task), turn});
  const std::scoped_lock lock(mutex_);
  for (; !ages_.empty() && ages_.front().second.seconds() >= lifetime_s_; ages_.pop_front()) {
    seeds_.erase(ages_.front().first);
  }
  const auto [entry, is_new] = seeds_.try_emplace(key);
  if (is_new) {
    std::random_device entropy;
    entry->second = std::uniform_int_distribution<uint64_t>()(entropy);
    ages_.emplace_back(key, WallClock());
  }
  return entry->second;
}

}  // namespace kw
