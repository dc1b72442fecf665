#include "data/formats/preferences.h"

#include <map>
#include <set>

namespace kw {

namespace {

/// An interval holds the noise of one judging. Between judgings the clocks and the neighbours change too.
constexpr double kLeastLead = 1.05;

}  // namespace

std::vector<std::pair<size_t, size_t>> preferences_among(const std::vector<Contender>& contenders,
                                                         const std::function<bool(int64_t attempt)>& is_refuted) {
  std::optional<size_t> best;
  std::map<std::string, size_t> fastest;  // on each device
  std::set<std::string> passing;
  std::map<std::pair<std::string, std::string>, double> highest;  // that each program may be, on each device
  for (size_t i = 0; i < contenders.size(); ++i) {
    const Contender& one = contenders[i];
    if (!one.failed) passing.insert(one.code);
    if (one.speedup) {
      double& high = highest[{one.code, one.device}];
      high = std::max(high, one.speedup->high);
    }
    if (!one.may_be_chosen || is_refuted(one.attempt)) continue;
    if (!best || one.merit >= contenders[*best].merit) best = i;
    if (!one.speedup) continue;
    size_t& leader = fastest.try_emplace(one.device, i).first->second;
    if (one.merit >= contenders[leader].merit) leader = i;
  }
  std::vector<std::pair<size_t, size_t>> pairs;
  std::set<std::string> rejected;
  for (size_t i = 0; i < contenders.size() && best; ++i) {
    const Contender& one = contenders[i];
    std::optional<size_t> better = one.failed && !passing.contains(one.code) ? best : std::nullopt;
    if (const auto leader = fastest.find(one.device); one.speedup && leader != fastest.end()) {
      const double low = contenders[leader->second].speedup.value_or(Interval{}).low;
      if (low > kLeastLead * highest.at({one.code, one.device})) better = leader->second;
    }
    if (better && rejected.insert(one.code).second) pairs.emplace_back(*better, i);
  }
  return pairs;
}

}  // namespace kw
