#pragma once

#include "judge/protocol/candidate.h"

// What only PyTorch's workers answer.
namespace kw::protocol {

struct StartTorch {
  bool one_queue = false;  ///< of the GPU's hardware queues
  KW_REQUEST("start", void, one_queue)
};

/// Its first trace can take a second, which is better not spent alone on the GPU. Later launches are a little slower.
struct StartProfiler {
  KW_REQUEST("start_profiler", void)
};

/// Lets go of the task, the candidate and their memory. Fails if the worker has lost its CUDA context.
struct Forget {
  KW_REQUEST("forget", void)
};

/// Stands in for a GPU.
struct Simulate {
  int capability = 0;
  int cores = 0;
  std::optional<int64_t> shared_bytes;  ///< if kernels are to be compiled for it as well
  double launch_budget_s = 0;
  KW_REQUEST("simulate", void, capability, cores, shared_bytes, launch_budget_s)
};

/// One kernel at one set of settings. What is optional is known only of one that was compiled.
struct TritonKernel {
  std::string name;
  int launches = 0;
  Extents grid;
  int64_t argument_bytes = 0;
  LaunchSettings settings;
  std::optional<int> line;
  std::optional<int64_t> threads;
  std::optional<int> registers;
  std::optional<int> spill_bytes;
  std::optional<int64_t> shared_bytes;
  std::optional<Listings> listings;
};
KW_RECEIVED(TritonKernel, name, launches, grid, argument_bytes, settings, line, threads, registers, spill_bytes,
            shared_bytes, listings)

struct ListTritonKernels {
  bool listings = false;
  KW_REQUEST("triton_kernels", std::vector<TritonKernel>, listings)
};

/// Each has ptxas's report, and with `listings` the code too.
struct ListNvrtcPrograms {
  bool listings = false;
  KW_REQUEST("nvrtc_listings", std::vector<Listings>, listings)
};

}  // namespace kw::protocol
