#pragma once

#include <tuple>

#include "judge/protocol/candidate.h"

// What only Ascend's workers answer.
namespace kw::protocol {

struct StartOnNpu {
  KW_REQUEST("start", void)
};

/// Stands in for an NPU.
struct SimulateNpu {
  std::string soc;
  int cube_cores = 0;
  int vector_cores = 0;
  double launch_budget_s = 0;
  KW_REQUEST("simulate_npu", void, soc, cube_cores, vector_cores, launch_budget_s)
};

/// Records the launches that a call on fake tensors reaches. Says why, if it does not reach its end.
struct TraceForNpu {
  const Task& task;
  const std::string& text;
  const std::string& name;
  KW_REQUEST("trace_for_npu", std::optional<std::string>, task, text, name)
};

struct NpuLaunch {
  /// Its name, and its operands and results as positions in `types`.
  using Operation = std::tuple<std::string, std::vector<size_t>, std::vector<size_t>>;

  std::string name;
  int line = 0;
  LaunchSettings settings;
  Names pointers;
  int64_t programs = 1;
  bool multibuffer = true;
  bool is_tuned = false;
  Names types;
  std::vector<Operation> operations;
  std::string standalone;  ///< a file that compiles this launch alone
};
KW_RECEIVED(NpuLaunch, name, line, settings, pointers, programs, multibuffer, is_tuned, types, operations, standalone)

/// Those that differ from all that were listed before.
struct ListNpuLaunches {
  KW_REQUEST("npu_launches", std::vector<NpuLaunch>)
};

/// msprof's table; nothing if it is not installed.
struct FinishProfile {
  KW_REQUEST("finish_profile", std::optional<std::string>)
};

// These two are for a worker that runs the makers' tools.

struct StandaloneKernel {
  std::string standalone;
  bool multibuffer = true;
};
KW_SENT(StandaloneKernel, standalone, multibuffer)

struct NpuCompilation {
  bool is_planned = false;  ///< the compiler got as far as placing the buffers
  std::string log;
};
KW_RECEIVED(NpuCompilation, is_planned, log)

struct CompileForNpu {
  std::string soc;
  std::vector<StandaloneKernel> kernels;
  KW_REQUEST("compile_kernels", std::vector<std::optional<NpuCompilation>>, soc, kernels)
};

/// As FinishProfile, after so many calls of the reference.
struct ProfileReference {
  const Task& task;
  int calls = 0;
  KW_REQUEST("profile_reference", std::optional<std::string>, task, calls)
};

}  // namespace kw::protocol
