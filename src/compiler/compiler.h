#pragma once

#include <map>
#include <string>
#include <vector>

#include "compiler/ir/source_graph.h"
#include "hardware/chip.h"
#include "hardware/target.h"

namespace kw {

/// What the tuner has decided. Anything left out is decided by the cost model.
struct Choices {
  std::map<std::string, std::string> decisions;  ///< Decision::name to one of its options
  std::map<std::string, std::string> schedules;  ///< Step::key to one of its schedules
  Target target = Target::Fastest;
  bool is_timed = false;  ///< `Fastest` can mean more than one language only where a tuner compares them
};

/// A choice that changes which kernels there are, such as whether a contraction is left to the library.
struct Decision {
  std::string name;
  std::vector<std::string> options;  ///< the cost model's favourite first
  std::string chosen;
};

/// A tensor that a step is given, at the example's sizes.
struct StepArgument {
  std::string name;
  FixedShape shape;
  DType dtype = DType::Float32;
};

/// One fused group: a module-level function of the emitted file that takes contiguous tensors, allocates its results
/// and launches its kernels. It writes to an argument only for an update in place or a piece of a concatenation.
struct Step {
  std::string name;  ///< of the function
  std::string key;   ///< equal for steps that compute the same thing on the same shapes, whatever their names
  std::vector<StepArgument> arguments;
  std::vector<int64_t> sizes;          ///< the run-time sizes that follow them; as in the example
  std::vector<std::string> schedules;  ///< those worth timing, the cost model's favourite first
  std::string chosen;
  double estimated_ms = 0;  ///< the cost model's guess, to spend tuning time where it matters
  size_t kernel = 0;        ///< the first one of the plan that it runs
  /// By argument: the elements that this kernel does not reach, and that the function is therefore given without.
  std::map<size_t, Extent> starts;
};

/// One call of a step in a forward.
struct StepUse {
  std::string step;
  std::string decision;  ///< of the contraction that it computes, or else of the next one; empty after the last
};

struct Compilation {
  std::string source;  ///< the standalone Python file
  std::vector<Step> steps;
  std::vector<StepUse> uses;
  std::vector<Decision> decisions;
  std::vector<std::string> library_calls;  ///< operators left to PyTorch
  std::vector<std::string> own_calls;    ///< the file's functions that launch kernels which have no schedule to choose
  std::vector<std::string> explanation;  ///< what was fused, what was not, and why
  int launches = 0;                      ///< steps and library calls in one forward
};

/// The decision whose option "library" leaves the whole module to PyTorch, and so costs what eager costs.
inline constexpr std::string_view kWholeModule = "module";

/// The decision whose option "graph" replays all launches as one CUDA graph. It changes no kernel.
inline constexpr std::string_view kLaunches = "launches";

Compilation compile(const SourceGraph& source, const Chip& chip, const Choices& choices = {});

/// For timing: a Python file for each schedule of each of `steps` in turn, which defines only that step's function.
std::vector<std::string> step_sources(const SourceGraph& source, const Chip& chip, const Choices& choices,
                                      const std::vector<Step>& steps);

}  // namespace kw
