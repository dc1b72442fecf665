#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compiler/compiler.h"
#include "store/tuning_cache.h"

namespace kw {

/// One step at one schedule, and a Python file that defines it so.
struct Trial {
  Step step;
  std::string schedule;
  std::string source;
};

/// Numbers drawn from a step's results, by which schedules are checked against each other.
using Fingerprint = std::vector<std::vector<double>>;

struct TrialResult {
  Reading reading;
  Fingerprint fingerprint;
  Fingerprint expected;  ///< from the schedule that the compilation itself holds
};

/// What the tuner asks of the machine, for one task. A failure is a result, never an exception.
class Timer {
 public:
  virtual ~Timer() = default;

  /// Compiles the trials side by side, without the device, starting no more once `out_of_time` says so. Gives the
  /// error of each that was started, in order: empty if it compiled.
  virtual std::vector<std::string> build(const std::vector<Trial>& trials,
                                         const std::function<bool()>& out_of_time) = 0;

  /// Times each whole forward on the task's inputs.
  virtual std::vector<Reading> time_forwards(const std::vector<Compilation>& compilations) = 0;

  /// Times each trial on the arguments that its step gets in `compilation`. Trials of one step are adjacent.
  virtual std::vector<TrialResult> time_trials(const Compilation& compilation, const std::vector<Trial>& trials) = 0;
};

}  // namespace kw
