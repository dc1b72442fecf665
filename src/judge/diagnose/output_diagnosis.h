#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "judge/criteria/criteria.h"
#include "judge/criteria/trial_plan.h"

// From a wrong output to its cause, the line that it comes from, and a fix that applies to that line.
namespace kw {

/// The smallest box around some elements of an output.
struct ElementSet {
  struct Axis {
    int64_t extent = 0;
    int64_t first = 0;
    int64_t last = 0;
  };

  int64_t count = 0;
  int64_t first = 0;  ///< flat index
  std::vector<Axis> axes;
};

struct WrongPattern {
  struct Example {
    std::vector<int64_t> index;
    std::string got;
    std::string wanted;
  };

  /// Of the answer to the reference's, with the mean distance that it leaves.
  struct Fit {
    double value = 0;
    double leftover = 0;
  };

  ElementSet wrong;
  ElementSet poisoned;  ///< those that still hold what the allocator put there
  ElementSet zero;
  int64_t nonfinite = 0;
  std::vector<Example> examples;
  bool transposed = false;
  bool permuted = false;
  double gap = 0;  ///< the mean distance from the reference
  Fit factor;
  Fit offset;
};

/// A change to the reference that brings it near to the answer: to some of its `operands`, or to the operator `op`.
struct Mistake {
  std::string kind;
  double leftover = 0;
  std::vector<std::string> operands;
  std::string op;
  std::string source;  ///< the task's line that calls `op`
  std::vector<double> numbers;
};

struct Landmark {
  int line = 0;
  std::string kernel;
};

/// Lines of the candidate's kernels, by what they do: "store output", "load linear.weight", "launch", "tf32 dot".
using Landmarks = std::map<std::string, Landmark>;

struct WrongOutput {
  Measurement output;
  TrialPlan trial;
  bool is_timed = false;
  std::map<std::string, int> baked;  ///< the weights that the constructor reads, each with its line
  std::optional<WrongPattern> pattern;
  std::vector<Mistake> mistakes;
  Landmarks landmarks;
};

Diagnosis diagnose_output(const WrongOutput& wrong);
Diagnosis diagnose_overrun(int64_t bytes, const Landmarks& landmarks);
Diagnosis diagnose_overwritten_input(const Landmarks& landmarks);

/// Says first that the fault shows with these settings only.
void blame_configuration(const std::string& settings, const Landmarks& landmarks, std::vector<Diagnosis>& found);

}  // namespace kw
