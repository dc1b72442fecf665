#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "judge/options.h"
#include "judge/process/wire.h"

// What the tuner's workers answer: the builders, and the timers for PyTorch and for JAX.
namespace kw::tuning {

struct TensorType {
  std::vector<int64_t> shape;
  std::string dtype;
};
KW_SENT(TensorType, shape, dtype)

struct StepSignature {
  std::string name;
  std::vector<TensorType> arguments;
  std::vector<int64_t> sizes;
};
KW_SENT(StepSignature, name, arguments, sizes)

/// An emitted file, and those of its steps that a request is about.
struct Program {
  std::string source;
  std::vector<StepSignature> steps;
};
KW_SENT(Program, source, steps)

struct Built {
  int64_t shared_bytes = 0;  ///< the most of any kernel
};
KW_RECEIVED(Built, shared_bytes)

struct Build {
  const Program& program;
  int capability = 0;
  KW_REQUEST("build", Built, program, capability)
};

struct Begun {
  bool is_new = false;  ///< the worker has not started the device yet
};
KW_RECEIVED(Begun, is_new)

struct Begin {
  const Task& task;
  KW_REQUEST("begin", Begun, task)
};

struct StartDevice {
  KW_REQUEST("start_device", void)
};

/// Fails if a kernel has faulted.
struct Synchronize {
  KW_REQUEST("synchronize", void)
};

struct Finish {
  KW_REQUEST("finish", void)
};

struct Load {
  const Program& program;
  KW_REQUEST("load", void, program)
};

struct KernelResources {
  int registers = 0;
  int spills = 0;
};
KW_RECEIVED(KernelResources, registers, spills)

struct ForwardProfile {
  double ms = 0;
  std::map<std::string, double> step_ms;
  std::vector<KernelResources> kernels;
};
KW_RECEIVED(ForwardProfile, ms, step_ms, kernels)

struct ProfileForward {
  const Program& program;
  KW_REQUEST("profile_forward", ForwardProfile, program)
};

struct TimeForward {
  const Program& program;
  int repeats = 0;
  KW_REQUEST("time_forward", std::vector<double>, program, repeats)
};

/// Numbers drawn from each of a step's results. JSON has no NaN, so what is not finite is missing.
using DrawnNumbers = std::vector<std::vector<std::optional<double>>>;

/// Runs the forward as far as `step`, whose arguments the trials then get.
struct CatchArguments {
  const Program& program;
  const std::string& step;
  KW_REQUEST("catch_arguments", DrawnNumbers, program, step)
};

struct FirstRun {
  double ms = 0;
  DrawnNumbers fingerprint;
  std::vector<KernelResources> kernels;
};
KW_RECEIVED(FirstRun, ms, fingerprint, kernels)

struct TryStep {
  const Program& program;
  KW_REQUEST("try_step", FirstRun, program)
};

struct TimeStep {
  const Program& program;
  int repeats = 0;
  KW_REQUEST("time_step", std::vector<double>, program, repeats)
};

/// By what share an operator's result grows when its operands grow by `nudge`.
struct ProbePrecision {
  std::string target;
  nlohmann::json arguments;  ///< the operator's own, by name
  double nudge = 0;
  KW_REQUEST("probe_precision", std::optional<double>, target, arguments, nudge)
};

}  // namespace kw::tuning
