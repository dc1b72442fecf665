#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "judge/process/gpu_gate.h"
#include "judge/process/worker_failure.h"

namespace kw {

struct WorkerSpec {
  std::string module;                 ///< its public functions are the handlers: `f(**arguments)` returns JSON data
  std::vector<std::string> readable;  ///< beside the system, Python and the worker's scratch folder
  std::vector<std::string> writable;
  bool fills_kernel_cache = false;  ///< shares a lasting Triton cache with the other workers of its `task`
  std::string task;                 ///< the text of the one task whose code it runs
  int64_t memory_bytes = 0;         ///< of host memory, children included; 0 is half of the machine's
  bool confined = true;             ///< false only for a profiler, whose target enters the sandbox itself
  bool uses_gpu = true;  ///< false for one that makes no CUDA context, is charged no device memory, and runs niced
  /// Installed modules that the server imports first, for all later workers. That is outside the sandbox, so they are
  /// never a task's choice.
  std::vector<std::string> preloaded;
};

/// One sandboxed Python process, killed with all its children on destruction. Use it from one thread at a time.
class Worker {
 public:
  struct Process;
  explicit Worker(std::unique_ptr<Process> process);
  Worker(Worker&&) noexcept;
  Worker& operator=(Worker&&) noexcept;
  ~Worker();

  /// Runs a handler; `ask`, in wire.h, is the typed way to. Throws WorkerFailure; after a timeout or a crash the worker
  /// is dead. A `lease` is suspended, and with it the device given to others, while the handler is inside Triton's or
  /// PyTorch's compilers.
  nlohmann::json call(std::string_view handler, const nlohmann::json& arguments, double timeout_s,
                      GpuGate::Lease* lease = nullptr);

  /// Sends the descriptor that came with this worker's last reply along with `other`'s next request.
  void pass_descriptor_to(Worker& other);

  /// Stops and continues the worker and its children.
  void freeze();
  void thaw();

  /// Keeps the worker's main thread on one core.
  void pin_to(int core);
  void unpin();

  /// Returns once none of its processes is left.
  void end();

  /// Forgets its busy time and its output so far.
  void reset_accounts();

  /// Once `stop` is signalled, `call` ends the worker and throws Cancelled.
  void cancel_on(std::stop_token stop);

  /// Whether its interpreter ended a program or a step of a `for` loop in the last `seconds` of its busy time.
  bool progressed_within(double seconds) const;

  bool alive() const;
  const std::string& scratch() const;
  double busy_s() const;    ///< time inside `call`, less waits for the GPU
  std::string log() const;  ///< the end of its standard output and error

 private:
  std::unique_ptr<Process> process_;
};

struct Machine {
  std::string gpu;  ///< empty when there is none
  int capability = 0;
  int64_t memory_bytes = 0;
  int64_t l2_bytes = 0;
  double memory_bytes_per_s = 0;
  std::string driver;
  std::string python;
  std::string torch;
  std::string triton;
  std::string cuda;
  std::vector<std::string> sandbox_gaps;  ///< protections that this kernel cannot give
  std::string jax;                        ///< its version; empty if it is not installed
  bool jax_has_cuda = false;              ///< its plug-in for NVIDIA's GPUs is installed
  std::string npu;                        ///< "Ascend910B3"; empty when there is none
  std::string triton_ascend;              ///< its version in KERNELWRIGHT_ASCEND_PYTHON; empty if there is none
  bool has_ascend_compiler = false;       ///< that Python also finds bishengir-compile
  std::string ascend_failure;             ///< why that Python cannot be used
  int gpu_cores = 0;
  int64_t shared_bytes_per_block = 0;
};

struct ForkServerConfig {
  std::string python;                 ///< the interpreter: sys.executable
  std::string cache_dir;              ///< compiled kernels are kept under it; empty for none
  bool use_gpu = true;                ///< false: behave as if there were none
  std::string gpu;                    ///< one of several, as CUDA_VISIBLE_DEVICES names it; empty for the first
  std::string npu;                    ///< the NPU to run on, as ASCEND_RT_VISIBLE_DEVICES names it; empty for none
  std::vector<std::string> readable;  ///< absolute paths that every worker may read and import from
  /// Every task and candidate will be of Kernelwright's own making, so one worker may serve many of them in turn.
  bool reuses_workers = false;
};

/// One process that has imported PyTorch and Triton, from which workers fork in milliseconds. Thread-safe.
/// It inherits PYTHONPATH, starts in the background, and must outlive its workers.
class ForkServer {
 public:
  explicit ForkServer(const ForkServerConfig& config);
  ~ForkServer();

  /// `spec.module` is imported once, in the server: it must not touch CUDA or start threads on import.
  Worker spawn(const WorkerSpec& spec);

  /// Probes on the first call. Meanwhile the server imports `next_module`, for the worker that is to follow.
  const Machine& machine(const std::string& next_module = "");
  GpuGate& gpu();
  bool reuses_workers() const;

 private:
  struct State;
  Worker fork(const WorkerSpec& spec, const std::string& kernel_cache);

  std::unique_ptr<State> state_;
};

}  // namespace kw
