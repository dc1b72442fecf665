#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "compiler/compiler.h"
#include "search/tuning/timer.h"
#include "store/tuning_cache.h"

namespace kw {

/// The compiler, bound to one graph and chip.
struct SearchSpace {
  std::function<Compilation(const Choices&)> compile;
  std::function<std::vector<std::string>(const Choices&, const std::vector<Step>&)> step_sources;
};

struct TuningLimits {
  /// No compile starts after this. The cost model's favourite, the library and the final choice are always timed.
  double budget_s = 20;
  /// Only this many of each step's schedules are tried. Unlike the budget, it gives the same trials on every run.
  int schedules = 16;
};

struct TuningJob {
  std::string task;    ///< a name for the records
  std::string device;  ///< TuningKey::device
  TuningLimits limits;
  std::function<void(const std::string&)> progress = [](const std::string&) {};
  std::function<void(const std::string&)> warn = [](const std::string&) {};
};

/// One plan of the module, at the best schedules found for it.
struct Variant {
  Choices choices;
  Compilation compilation;
  Reading reading;
  std::optional<double> untuned_ms;  ///< of the cost model's favourite alone: its time before any schedule was tuned
};

/// Infinite if it failed.
double ms_of(const Variant& variant);

/// "conv=packed, norm=recompute"
std::string describe_decisions(const Compilation& compilation);

bool left_to_library(const Compilation& compilation);

/// Searches plans by the time of the whole forward, changing one decision at a time, and then the schedules of the
/// plans that could still win. Gives every plan that it tried: the fastest first, and last those that failed.
std::vector<Variant> tune(const SearchSpace& space, Timer& timer, TuningCache& cache, const TuningJob& job);

/// Of what `tune` gave, the plans that beat the library, the best first. If there is none, one that may have lost only
/// because something held up its calls.
std::vector<Choices> worth_judging(const std::vector<Variant>& variants);

}  // namespace kw
