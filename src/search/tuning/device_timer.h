#pragma once

#include <cstdint>

#include "judge/options.h"
#include "search/tuning/timer.h"
#include "search/tuning/worker_pool.h"

namespace kw {

/// The workers of all tasks being tuned.
struct Workshop {
  /// `timing_workers` load code while another has the device; only one ever times at once.
  Workshop(ForkServer& fork_server, int timing_workers);

  ForkServer& server;
  WorkerPool builders;  ///< one for each core
  WorkerPool timers;    ///< they find what the builders compiled in the task's cache
  WorkerPool jax_timers;
};

/// Leaves a timing worker idle for the task, with its CUDA context made. A failure shows at its first use.
void start_timer(Workshop& workshop, const Task& task) noexcept;

/// A generous guess at the device memory that running the graph takes, eagerly or fused.
int64_t working_bytes(const SourceGraph& graph);

class DeviceTimer final : public Timer {
 public:
  DeviceTimer(Workshop& workshop, const Task& task, const SourceGraph& graph, const Chip& chip)
      : workshop_(workshop), task_(task), graph_(graph), chip_(chip) {}
  ~DeviceTimer() override;
  DeviceTimer(const DeviceTimer&) = delete;
  DeviceTimer& operator=(const DeviceTimer&) = delete;

  std::vector<std::string> build(const std::vector<Trial>& trials, const std::function<bool()>& out_of_time) override;
  std::vector<Reading> time_forwards(const std::vector<Compilation>& compilations) override;
  std::vector<TrialResult> time_trials(const Compilation& compilation, const std::vector<Trial>& trials) override;

 private:
  Workshop& workshop_;
  const Task& task_;
  const SourceGraph& graph_;
  const Chip& chip_;
};

}  // namespace kw
