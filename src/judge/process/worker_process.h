#pragma once

#include <string>

#include "judge/process/descriptor.h"
#include "judge/process/worker.h"

namespace kw {

/// The supervisor's hold on a worker. The worker's parent is its warden: a trusted process that enforces its limits,
/// says how it ended, and cleans up after it when `warden` closes, even if the supervisor itself is killed.
struct Worker::Process {
  /// Waits until the warden has announced the worker.
  Process(Descriptor channel_end, Descriptor output_end, Descriptor warden_end, GpuGate& gpu_gate, bool uses_gpu);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// Sends `unsent` and reads output until a whole line has come from the worker. Empty once `deadline` has passed.
  std::optional<std::string> exchange(double deadline);

  /// Returns once no process of the worker is left, with what the warden said.
  std::string end();

  [[noreturn]] void fail(WorkerFailure::Kind kind, const std::string& message, bool kept_gpu = false);
  void read_output();
  void signal(int number) const;

  Descriptor channel;
  Descriptor output;
  Descriptor warden;
  Descriptor incoming;
  Descriptor outgoing;
  GpuGate& gate;
  int64_t charged_bytes;
  int group = 0;
  std::string scratch;
  std::string unsent;
  std::string unread;
  std::string said_by_warden;
  std::string log;
  int64_t output_bytes = 0;
  double busy_s = 0;
  std::optional<double> busy_s_at_progress;
  std::stop_token stop;
};

}  // namespace kw
