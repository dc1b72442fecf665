#include "search/tuning/tuner.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "search/tuning/measurer.h"
#include "search/tuning/neighbours.h"

namespace kw {

namespace {

/// A plan that leaves more to the library must be faster by this factor to win.
constexpr double kTie = 1.02;
/// The share of a step's time that a better schedule may plausibly save.
constexpr double kReach = 0.45;
/// A step with less than this share of the forward keeps the cost model's schedule.
constexpr double kNegligibleShare = 0.03;
/// Plans within this factor of the fastest were timed at different moments, and meet again before one is chosen. The
/// library gets a wider field, as a wrong win of its own costs the most.
constexpr double kCloseRun = 1.25;
constexpr double kCloseToLibrary = 1.6;
/// Calls that take longer than this on average keep the device busy while the host prepares the next.
constexpr double kLaunchBoundMs = 0.1;
/// A call that takes this much longer than its steps may have waited for another program's turn on the device.
constexpr double kStalledMs = 0.7;
/// Plans of our own that are judged before the library gets its turn. The fastest few often share their arithmetic.
constexpr size_t kMostJudged = 5;
constexpr size_t kMostStepsTuned = 32;
constexpr size_t kMostFinalists = 3;
constexpr int kMostRounds = 3;
constexpr int kMostPlansTuned = 3;
/// Plans are compiled and timed this many at a time, with a look at the budget in between.
constexpr size_t kBatch = 8;
constexpr size_t kNetworkBatch = 2;
/// The rest of a network's budget is kept for its schedules.
constexpr double kNetworkPlansShare = 0.5;
constexpr double kNever = std::numeric_limits<double>::infinity();

/// The variant's distinct steps that have schedules to choose from and time to save, and the time in them.
std::pair<std::vector<Step>, double> worth_tuning(const Variant& variant) {
  std::map<std::string, double> ms_by_key;
  for (const Step& step : variant.compilation.steps) {
    const auto measured = variant.reading.step_ms.find(step.name);
    if (measured != variant.reading.step_ms.end() && step.schedules.size() > 1) ms_by_key[step.key] += measured->second;
  }
  std::vector<Step> steps;
  double total_ms = 0;
  // A model of many steps has no large one, so the bar is at most a fraction of the average.
  const double share = std::min(kNegligibleShare, 0.5 / static_cast<double>(ms_by_key.size() + 1));
  // The longest come first, in case the budget ends.
  std::vector<Step> by_time = variant.compilation.steps;
  const auto ms_in = [&](const Step& step) { return ms_by_key.contains(step.key) ? ms_by_key.at(step.key) : 0; };
  std::stable_sort(by_time.begin(), by_time.end(), [&](const Step& a, const Step& b) { return ms_in(a) > ms_in(b); });
  for (const Step& step : by_time) {
    const auto entry = ms_by_key.extract(step.key);
    if (!entry || entry.mapped() < share * ms_of(variant)) continue;
    steps.push_back(step);
    total_ms += entry.mapped();
    if (steps.size() == kMostStepsTuned) break;
  }
  return {steps, total_ms};
}

bool was_held_up(const Variant& variant, double library_ms) {
  if (!variant.reading.ms || variant.reading.step_ms.empty() || !variant.compilation.library_calls.empty())
    return false;
  double steps_ms = 0;
  for (const auto& [name, ms] : variant.reading.step_ms) steps_ms += ms;
  return steps_ms < library_ms && ms_of(variant) > steps_ms + kStalledMs;
}

class Tuner {
 public:
  Tuner(const SearchSpace& space, Timer& timer, TuningCache& cache, const TuningJob& job)
      : space_(space), job_(job), measurer_(space, timer, cache, job) {}

  std::vector<Variant> run() {
    search_plans();
    variants_[0].untuned_ms = variants_[0].reading.ms;
    search_schedules();
    try_replay();
    if (!measurer_.out_of_time()) measurer_.run_off(finalists());
    size_t fewest_calls = std::numeric_limits<size_t>::max();
    const auto calls = [](const Variant& variant) {
      return variant.compilation.library_calls.size() + (left_to_library(variant.compilation) ? 1 : 0);
    };
    for (const Variant& variant : variants_) {
      if (variant.reading.ms) fewest_calls = std::min(fewest_calls, calls(variant));
    }
    const auto score = [&](const Variant& variant) {
      return ms_of(variant) * (calls(variant) > fewest_calls ? kTie : 1.0);
    };
    std::stable_sort(variants_.begin(), variants_.end(),
                     [&](const Variant& left, const Variant& right) { return score(left) < score(right); });
    return std::move(variants_);
  }

 private:
  /// Adds the plan to `queue` unless it was seen before. One that the compiler fails on is reported and left out.
  void propose(const Choices& choices, std::vector<Variant>& queue) {
    try {
      Compilation compilation = space_.compile(choices);
      if (seen_.insert(compilation.source).second) queue.push_back({choices, std::move(compilation), {}});
    } catch (const InternalError& error) {
      job_.warn(fmt::format("a plan was skipped: {}", error.what()));
    }
  }

  void measure(std::vector<Variant> batch) {
    measurer_.time_variants(batch);
    for (Variant& variant : batch) {
      report(variant);
      seen_.insert(variant.compilation.source);  // a broken schedule may have been replaced
      variants_.push_back(std::move(variant));
    }
  }

  void report(const Variant& variant) const {
    const std::string plan = describe_decisions(variant.compilation);
    if (variant.reading.ms) {
      job_.progress(fmt::format("{:9.4f} ms  {}", *variant.reading.ms, plan));
    } else {
      job_.warn(fmt::format("{} failed: {}", plan, variant.reading.error));
    }
  }

  size_t fastest_own_plan() const {
    const auto own_ms = [](const Variant& v) { return left_to_library(v.compilation) ? kNever : ms_of(v); };
    return std::min_element(variants_.begin(), variants_.end(),
                            [&](const Variant& left, const Variant& right) { return own_ms(left) < own_ms(right); }) -
           variants_.begin();
  }

  std::vector<Variant*> finalists() {
    std::vector<Variant*> field;
    for (Variant& variant : variants_) {
      if (variant.reading.ms) field.push_back(&variant);
    }
    if (field.empty()) return field;
    std::sort(field.begin(), field.end(), [](auto* left, auto* right) { return ms_of(*left) < ms_of(*right); });
    const double bar_ms = ms_of(*field[0]) * (left_to_library(field[0]->compilation) ? kCloseToLibrary : kCloseRun);
    std::erase_if(field, [&](const Variant* variant) { return ms_of(*variant) > bar_ms; });
    field.resize(std::min(field.size(), kMostFinalists));
    return field;
  }

  void search_plans() {
    Variant centre{{}, space_.compile({}), {}};
    seen_.insert(centre.compilation.source);
    std::vector<Variant> queue{centre};
    const bool is_large = is_network(centre.compilation);
    size_t centre_position = 0;
    for (int round = 0; round < (is_large ? 1 : kMostRounds); ++round) {
      const size_t first_neighbour = variants_.size();
      for (const Choices& choices : neighbours(centre)) {
        const bool required = variants_.empty() && queue.size() < 2;
        if (!required && measurer_.out_of_time(is_large ? kNetworkPlansShare : 1)) break;
        propose(choices, queue);
        if (queue.size() == (is_large ? kNetworkBatch : kBatch)) measure(std::exchange(queue, {}));
      }
      measure(std::exchange(queue, {}));
      std::vector<const Variant*> tried;
      for (size_t i = first_neighbour; i < variants_.size(); ++i) tried.push_back(&variants_[i]);
      propose((is_large ? best_of_each : all_gains)(variants_[centre_position], tried, kTie), queue);
      measure(std::exchange(queue, {}));

      const size_t fastest = fastest_own_plan();
      if (ms_of(variants_[fastest]) * kTie >= ms_of(variants_[centre_position])) return;
      centre_position = fastest;
      centre = variants_[fastest];
    }
  }

  void search_schedules() {
    const auto hope_ms = [](const Variant& variant) { return ms_of(variant) - kReach * worth_tuning(variant).second; };
    std::stable_sort(variants_.begin(), variants_.end(),
                     [&](const Variant& left, const Variant& right) { return hope_ms(left) < hope_ms(right); });
    double best_ms = kNever;
    for (const Variant& variant : variants_) best_ms = std::min(best_ms, ms_of(variant));
    int tuned = 0;
    for (Variant& variant : variants_) {
      if (!variant.reading.ms || worth_tuning(variant).first.empty()) continue;
      // The most promising plan is tuned whatever its time, since the cost model's schedule can be far off.
      if (tuned == (is_network(variant.compilation) ? 1 : kMostPlansTuned) || (tuned > 0 && hope_ms(variant) > best_ms))
        return;
      ++tuned;
      try {
        tune_schedules(variant);
      } catch (const InternalError& error) {
        job_.warn(fmt::format("a plan was left untuned: {}", error.what()));
      }
      best_ms = std::min(best_ms, ms_of(variant));
    }
  }

  /// The fastest plan is tried as a CUDA graph if launches may be what holds it up, and without one if not.
  void try_replay() {
    const Variant& fastest = variants_[fastest_own_plan()];
    const auto launches = static_cast<double>(fastest.compilation.launches);
    Choices choices = fastest.choices;
    choices.decisions[std::string(kLaunches)] = ms_of(fastest) > launches * kLaunchBoundMs ? "direct" : "graph";
    std::vector<Variant> queue;
    seen_.insert(fastest.compilation.source);
    propose(choices, queue);
    if (!queue.empty()) measure(std::move(queue));
  }

  void tune_schedules(Variant& variant) {
    job_.progress(fmt::format("tuning {}", describe_decisions(variant.compilation)));
    const std::map<std::string, std::string> best = measurer_.best_schedules(variant, worth_tuning(variant).first);
    std::vector<Variant> tuned{variant};
    for (const auto& [key, schedule] : best) tuned[0].choices.schedules[key] = schedule;
    tuned[0].compilation = space_.compile(tuned[0].choices);
    if (tuned[0].compilation.source == variant.compilation.source) return;
    measurer_.time_variants(tuned);
    report(tuned[0]);
    // Even if it is slower as a whole: the schedule that it replaces may have been dropped as wrong.
    if (tuned[0].reading.ms) variant = std::move(tuned[0]);
  }

  const SearchSpace& space_;
  const TuningJob& job_;
  Measurer measurer_;
  std::vector<Variant> variants_;
  std::set<std::string> seen_;
};

}  // namespace

double ms_of(const Variant& variant) { return variant.reading.ms.value_or(kNever); }

std::string describe_decisions(const Compilation& compilation) {
  if (left_to_library(compilation)) return "the library";
  std::map<std::string, int> counts;
  for (const Decision& decision : compilation.decisions) ++counts[decision.chosen];
  const bool abridges = is_network(compilation);
  std::vector<std::string> parts;
  for (const Decision& decision : compilation.decisions) {
    if (decision.name == kWholeModule || (decision.name == kLaunches && decision.chosen == "direct")) continue;
    const int count = abridges ? std::exchange(counts[decision.chosen], 0) : 1;
    if (count == 0) continue;
    parts.push_back(fmt::format("{}{}={}", decision.name, count > 1 ? fmt::format(" and {} more", count - 1) : "",
                                decision.chosen));
  }
  return parts.empty() ? "fused kernels" : join(parts, ", ");
}

bool left_to_library(const Compilation& compilation) {
  return std::any_of(compilation.decisions.begin(), compilation.decisions.end(), [](const Decision& decision) {
    return decision.name == kWholeModule && decision.chosen == "library";
  });
}

std::vector<Variant> tune(const SearchSpace& space, Timer& timer, TuningCache& cache, const TuningJob& job) {
  return Tuner(space, timer, cache, job).run();
}

std::vector<Choices> worth_judging(const std::vector<Variant>& variants) {
  std::vector<Choices> ranking;
  for (const Variant& variant : variants) {
    if (!variant.reading.ms || left_to_library(variant.compilation) || ranking.size() == kMostJudged) break;
    ranking.push_back(variant.choices);
  }
  for (const Variant& variant : variants) {
    if (ranking.empty() && was_held_up(variant, ms_of(variants[0]))) ranking.push_back(variant.choices);
  }
  return ranking;
}

}  // namespace kw
