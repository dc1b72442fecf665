#include "search/tuning/neighbours.h"

#include <algorithm>
#include <map>

namespace kw {

namespace {

constexpr size_t kMostSearchedSingly = 6;

bool is_open(const Decision& decision) { return decision.name != kLaunches && decision.name != kWholeModule; }

/// "output" of "conv.output", and empty for a contraction's strategy.
std::string kind_of(const Decision& decision) {
  const size_t dot = decision.name.rfind('.');
  if (dot != std::string::npos) return decision.name.substr(dot + 1);
  const bool is_strategy = std::count(decision.options.begin(), decision.options.end(), "library") > 0;
  return is_strategy && is_open(decision) ? "" : decision.name;
}

std::map<std::string, double> ms_by_decision(const Variant& variant) {
  std::map<std::string, int> calls;
  for (const StepUse& use : variant.compilation.uses) ++calls[use.step];
  std::map<std::string, double> ms;
  for (const StepUse& use : variant.compilation.uses) {
    const auto measured = variant.reading.step_ms.find(use.step);
    if (measured != variant.reading.step_ms.end()) ms[use.decision] += measured->second / calls[use.step];
  }
  return ms;
}

/// Whether the two differ in nothing but their own strategies, so that their steps' times can be compared.
bool is_comparable(const Compilation& one, const Compilation& other) {
  const auto agrees = [&](const Decision& decision) {
    const auto same = std::find_if(other.decisions.begin(), other.decisions.end(),
                                   [&](const Decision& it) { return it.name == decision.name; });
    return same == other.decisions.end() || same->chosen == decision.chosen ||
           (kind_of(decision).empty() && decision.chosen != "library" && same->chosen != "library");
  };
  return std::all_of(one.decisions.begin(), one.decisions.end(), agrees);
}

}  // namespace

bool is_network(const Compilation& compilation) {
  return static_cast<size_t>(std::count_if(compilation.decisions.begin(), compilation.decisions.end(), is_open)) >
         kMostSearchedSingly;
}

std::vector<Choices> neighbours(const Variant& centre) {
  const bool moves_together = is_network(centre.compilation);
  std::vector<Choices> found;
  std::map<std::pair<std::string, std::string>, size_t> places;
  // A network's budget may end early, and its strategies are the likeliest to gain.
  std::vector<Decision> decisions = centre.compilation.decisions;
  std::stable_partition(decisions.begin(), decisions.end(),
                        [&](const Decision& it) { return !moves_together || !is_open(it) || kind_of(it).empty(); });
  for (const Decision& decision : decisions) {
    for (const std::string& option : decision.options) {
      if (option == decision.chosen || decision.name == kLaunches) continue;
      const std::string kind = moves_together ? kind_of(decision) : decision.name;
      const auto [place, is_new] = places.try_emplace({kind, option}, found.size());
      if (is_new) found.push_back(centre.choices);
      found[place->second].decisions[decision.name] = option;
    }
  }
  return found;
}

Choices all_gains(const Variant& centre, const std::vector<const Variant*>& tried, double tie) {
  std::vector<const Variant*> gains;
  std::copy_if(tried.begin(), tried.end(), std::back_inserter(gains), [&](const Variant* variant) {
    return !left_to_library(variant->compilation) && ms_of(*variant) * tie < ms_of(centre);
  });
  std::sort(gains.begin(), gains.end(), [](auto* left, auto* right) { return ms_of(*left) > ms_of(*right); });
  Choices combined = centre.choices;
  for (const Variant* gain : gains) {
    for (const auto& choice : gain->choices.decisions) {
      const auto before = centre.choices.decisions.find(choice.first);
      if (before == centre.choices.decisions.end() || *before != choice)
        combined.decisions[choice.first] = choice.second;
    }
  }
  return combined;
}

Choices best_of_each(const Variant& centre, const std::vector<const Variant*>& tried, double tie) {
  Choices combined = all_gains(centre, tried, tie);
  std::map<std::string, double> least_ms;
  std::vector<const Variant*> all{&centre};
  all.insert(all.end(), tried.begin(), tried.end());
  for (const Variant* variant : all) {
    if (!variant->reading.ms || !is_comparable(centre.compilation, variant->compilation)) continue;
    const std::map<std::string, double> ms = ms_by_decision(*variant);
    for (const Decision& decision : variant->compilation.decisions) {
      const auto spent = ms.find(decision.name);
      if (spent == ms.end()) continue;
      const auto [least, is_first] = least_ms.try_emplace(decision.name, spent->second);
      if (!is_first && spent->second * tie >= least->second) continue;
      least->second = spent->second;
      combined.decisions[decision.name] = decision.chosen;
    }
  }
  return combined;
}

}  // namespace kw
