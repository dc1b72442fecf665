#include "search/tuning/measurer.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "base/digest.h"
#include "search/tuning/agreement.h"

namespace kw {

namespace {

int rank_of(const Step& step, const std::string& schedule) {
  return static_cast<int>(std::find(step.schedules.begin(), step.schedules.end(), schedule) - step.schedules.begin());
}

}  // namespace

TuningKey Measurer::key_of(const Variant& variant) const {
  return {job_.device, "variant", first_digest(variant.compilation.source), ""};
}

std::optional<Reading> Measurer::known(const Trial& trial) const {
  const auto found = cache_.find({job_.device, "step", trial.step.key, trial.schedule});
  if (!found) return std::nullopt;
  // A time holds for any step that computes the same. A failure holds for the same code, unless the device was full.
  const bool holds = found->reading.ms || (found->source == digest(trial.source) && !found->reading.lacked_memory);
  return holds ? std::optional(found->reading) : std::nullopt;
}

void Measurer::record(const Trial& trial, const Reading& reading) {
  cache_.add({.key = {job_.device, "step", trial.step.key, trial.schedule},
              .reading = reading,
              .source = digest(trial.source),
              .task = job_.task,
              .label = trial.step.name,
              .rank = rank_of(trial.step, trial.schedule),
              .estimated_ms = trial.step.estimated_ms});
  if (!reading.ms) job_.progress(fmt::format("dropped {} at {}: {}", trial.step.name, trial.schedule, reading.error));
}

void Measurer::build(const std::vector<Trial>& trials, bool bounded) {
  std::vector<Trial> fresh;
  std::set<TrialKey> queued;
  for (const Trial& trial : trials) {
    const TrialKey key(trial.step.key, trial.schedule);
    if (build_errors_.contains(key) || !queued.insert(key).second) continue;
    if (const auto reading = known(trial); reading && !reading->ms) {
      build_errors_[key] = reading->error;
    } else {
      fresh.push_back(trial);
    }
  }
  if (fresh.empty()) return;
  const std::vector<std::string> errors = timer_.build(fresh, [&] { return bounded && out_of_time(); });
  for (size_t i = 0; i < errors.size(); ++i) {
    build_errors_[{fresh[i].step.key, fresh[i].schedule}] = errors[i];
    if (!errors[i].empty()) record(fresh[i], {.error = errors[i]});
  }
}

/// Whether the variant changed. One with a step that has run out of schedules gets that step's error.
bool Measurer::replace_broken_schedules(Variant& variant) {
  // An error that outlasts this many schedules is the kernel's, not the schedule's.
  constexpr int kAttempts = 3;
  bool changed = false;
  for (const Step& step : variant.compilation.steps) {
    const auto broken = [&](const std::string& schedule) {
      const auto found = build_errors_.find({step.key, schedule});
      return found != build_errors_.end() && !found->second.empty();
    };
    if (!broken(step.chosen)) continue;
    const auto next = std::find_if_not(step.schedules.begin(), step.schedules.end(), broken);
    if (next == step.schedules.end() || next - step.schedules.begin() >= kAttempts) {
      variant.reading.error = fmt::format("{}: {}", step.name, build_errors_.at({step.key, step.chosen}));
      return false;
    }
    variant.choices.schedules[step.key] = *next;
    changed = true;
  }
  if (changed) variant.compilation = space_.compile(variant.choices);
  return changed;
}

void Measurer::time_variants(std::vector<Variant>& variants) {
  std::vector<Variant*> unbuilt;
  std::vector<Variant*> untimed;
  for (Variant& variant : variants) {
    variant.reading = {};
    unbuilt.push_back(&variant);
  }
  const auto recall = [&](Variant* variant) {
    const auto found = cache_.find(key_of(*variant));
    // A forward that failed is tried again: the cause may have been the device's free memory.
    if (found && found->reading.ms) variant->reading = found->reading;
    return variant->reading.ms.has_value();
  };
  while (std::erase_if(unbuilt, recall), !unbuilt.empty()) {
    std::vector<Trial> trials;
    for (const Variant* variant : unbuilt) {
      for (const Step& step : variant->compilation.steps) {
        if (!build_errors_.contains({step.key, step.chosen})) {
          trials.push_back({step, step.chosen, variant->compilation.source});
        }
      }
    }
    build(trials, /*bounded=*/false);
    std::erase_if(unbuilt, [&](Variant* variant) {
      if (replace_broken_schedules(*variant)) return false;
      if (variant->reading.error.empty()) untimed.push_back(variant);
      return true;
    });
  }
  if (!untimed.empty()) time_forwards(untimed);
}

void Measurer::run_off(const std::vector<Variant*>& finalists) {
  if (has_timed_a_forward_ && finalists.size() > 1) time_forwards(finalists);
}

void Measurer::time_forwards(const std::vector<Variant*>& variants) {
  has_timed_a_forward_ = true;
  std::vector<Compilation> compilations;
  compilations.reserve(variants.size());
  for (const Variant* variant : variants) compilations.push_back(variant->compilation);
  const std::vector<Reading> readings = timer_.time_forwards(compilations);
  for (size_t i = 0; i < variants.size(); ++i) {
    Variant& variant = *variants[i];
    if (variant.reading.ms && !(readings.at(i).ms && readings[i].ms < variant.reading.ms)) continue;
    variant.reading = readings.at(i);
    double estimated_ms = 0;
    for (const Step& step : variant.compilation.steps) estimated_ms += step.estimated_ms;
    cache_.add({.key = key_of(variant),
                .reading = variant.reading,
                .task = job_.task,
                .label = describe_decisions(variant.compilation),
                .estimated_ms = estimated_ms});
  }
}

void Measurer::time_trials(const Compilation& compilation, const std::vector<Trial>& trials) {
  std::vector<TrialResult> results = timer_.time_trials(compilation, trials);
  std::map<std::string, std::vector<size_t>> ran;
  for (size_t i = 0; i < trials.size(); ++i) {
    if (results.at(i).reading.ms) ran[trials[i].step.key].push_back(i);
  }
  for (const auto& [key, positions] : ran) {
    std::vector<Fingerprint> votes{results[positions.front()].expected};
    for (const size_t i : positions) votes.push_back(results[i].fingerprint);
    const std::vector<bool> agrees = sides_with_majority(votes);
    for (size_t vote = 1; vote < votes.size(); ++vote) {
      if (agrees[vote]) continue;
      results[positions[vote - 1]].reading = {.error = "its result disagrees with the other schedules'"};
    }
  }
  for (size_t i = 0; i < trials.size(); ++i) record(trials[i], results[i].reading);
}

std::map<std::string, std::string> Measurer::best_schedules(const Variant& variant, const std::vector<Step>& steps) {
  std::vector<Step> limited = steps;
  for (Step& step : limited) step.schedules.resize(std::min<size_t>(step.schedules.size(), job_.limits.schedules));
  std::vector<std::string> sources = space_.step_sources(variant.choices, limited);
  std::vector<Trial> trials;
  for (const Step& step : limited) {
    for (const std::string& schedule : step.schedules)
      trials.push_back({step, schedule, std::move(sources.at(trials.size()))});
  }

  std::vector<Trial> untimed;
  std::copy_if(trials.begin(), trials.end(), std::back_inserter(untimed), [&](const Trial& t) { return !known(t); });
  // If the budget ends early, every step has had its most promising schedules.
  std::vector<Trial> by_rank = untimed;
  std::stable_sort(by_rank.begin(), by_rank.end(), [](const Trial& left, const Trial& right) {
    return rank_of(left.step, left.schedule) < rank_of(right.step, right.schedule);
  });
  build(by_rank, /*bounded=*/true);
  std::erase_if(untimed, [&](const Trial& trial) {
    const auto built = build_errors_.find({trial.step.key, trial.schedule});
    return built == build_errors_.end() || !built->second.empty();
  });
  if (!untimed.empty()) time_trials(variant.compilation, untimed);

  std::map<std::string, std::string> best;
  std::map<std::string, double> best_ms;
  for (const Trial& trial : trials) {
    const auto reading = known(trial);
    if (!reading || !reading->ms) continue;
    double& ms = best_ms.try_emplace(trial.step.key, std::numeric_limits<double>::infinity()).first->second;
    if (*reading->ms >= ms) continue;
    ms = *reading->ms;
    best[trial.step.key] = trial.schedule;
  }
  return best;
}

}  // namespace kw
