#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

#include "judge/options.h"
#include "judge/process/gpu_gate.h"
#include "search/tuning/worker_pool.h"

namespace kw {

/// One task's turn with a timing worker. Host work comes first; from the first call that uses the device until
/// destruction, which frees every tensor, the session holds device memory and a lease.
class DeviceSession {
 public:
  DeviceSession(WorkerPool& timers, GpuGate& gate, const Task& task, int64_t bytes)
      : loan_(timers, task), gate_(gate), task_(task), bytes_(bytes) {}
  ~DeviceSession();
  DeviceSession(const DeviceSession&) = delete;
  DeviceSession& operator=(const DeviceSession&) = delete;

  /// Runs a request of protocol.h, through `ask`. Throws WorkerFailure, after which the session goes on, with a new
  /// worker if the failure took the old one or its CUDA context with it.
  nlohmann::json call(std::string_view handler, const nlohmann::json& arguments, GpuUse use);

 private:
  void recover();

  WorkerPool::Loan loan_;
  GpuGate& gate_;
  const Task& task_;
  int64_t bytes_;
  bool has_task_ = false;
  std::optional<GpuGate::Reservation> reservation_;
  std::optional<GpuGate::Lease> lease_;
  GpuUse use_ = GpuUse::none;
};

}  // namespace kw
