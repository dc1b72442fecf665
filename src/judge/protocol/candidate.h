#pragma once

#include <map>
#include <set>

#include "judge/diagnose/output_diagnosis.h"
#include "judge/options.h"
#include "judge/protocol/calls.h"

// What the candidate's worker answers, under every back end. Nothing that it says of the outputs' values is believed.
namespace kw {

void from_json(const nlohmann::json& json, Landmark& landmark);

}  // namespace kw

namespace kw::protocol {

using Listings = std::map<std::string, std::string>;
using LaunchSettings = std::map<std::string, int64_t>;

struct Loaded {
  bool autotunes = false;
  std::optional<int> kernels;
};
KW_RECEIVED(Loaded, autotunes, kernels)

struct Load {
  const Task& task;
  const std::string& text;
  const std::string& name;
  KW_REQUEST("load", Loaded, task, text, name)
};

/// Compiles what a call on fake tensors reaches.
struct Rehearse {
  bool on_all_cores = true;
  KW_REQUEST("rehearse", void, on_all_cores)
};

/// Maps the shared memory, whose descriptor goes with the request.
struct Attach {
  Layout layout;
  int64_t most_bytes = 0;
  bool free_memory = false;
  KW_REQUEST("attach", void, layout, most_bytes, free_memory)
};

struct Built {
  std::set<std::string> shared;      ///< the reference's state for which the model has a place
  std::map<std::string, int> baked;  ///< what its constructor computes other tensors from, and on which line
};
KW_RECEIVED(Built, shared, baked)

/// Makes a new model with the reference's state.
struct Build {
  bool keeps_baked = false;
  KW_REQUEST("build", Built, keeps_baked)
};

struct Ran {
  std::vector<TensorForm> outputs;
  int64_t written_bytes = 0;
  int64_t overrun_bytes = 0;
  Names operators;                           ///< of PyTorch's
  std::vector<double> replay_gaps;           ///< between the answer and what is left of it without the kernels
  std::optional<int> configurations;         ///< the most that an autotuned kernel has
  std::optional<std::string> configuration;  ///< the settings that were taken
};
KW_RECEIVED(Ran, outputs, written_bytes, overrun_bytes, operators, replay_gaps, configurations, configuration)

struct Run {
  uint64_t seed = 0;
  bool replay = false;
  bool sees_copies = false;
  std::optional<int> configuration;  ///< that each autotuned kernel is to take
  KW_REQUEST("run", Ran, seed, replay, sees_copies, configuration)
};

struct FindLandmarks {
  KW_REQUEST("find_landmarks", Landmarks)
};

/// Calls the model many times with its kernels skipped, to outlast a cache that counts calls.
struct Idle {
  KW_REQUEST("idle", void)
};

/// As TraceDevice, of a reference that this worker builds.
struct TraceTask {
  KW_REQUEST("trace_task", std::vector<DeviceLaunch>)
};

/// For a worker of its own, which reruns the candidate under a tool. Nothing comes back if that is not installed.
struct RunUnder {
  Names command;
  const Task& task;
  const std::string& text;
  const std::string& name;
  KW_REQUEST("run_under", std::optional<std::string>, command, task, text, name)
};

}  // namespace kw::protocol
