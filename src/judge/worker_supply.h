#pragma once

#include <deque>
#include <future>
#include <list>
#include <mutex>

#include "judge/judging.h"

namespace kw {

/// Starts and ends the judge's workers. Making a CUDA context is slow and stalls the device, and so is ending one, so
/// workers are made ahead and ended behind, and a task's reference serves its next candidate too. Thread-safe.
class WorkerSupply {
 public:
  explicit WorkerSupply(ForkServer& server) : server_(server) {}

  /// `task` names all that the reference's worker is given. With an empty one, that worker is new.
  WorkerPair take(const std::string& task, bool with_peers, bool one_queue);

  /// Ends the candidate's worker. The reference's is kept for `task`, unless that is empty.
  void take_back(Judging& judging, const std::string& task);

  /// Ends the references that are kept, for one who needs their memory.
  void end_resting();

 private:
  struct Resting {
    std::string task;
    double since_s = 0;
    Worker worker;
  };

  using Spares = std::deque<std::future<Worker>>;

  std::future<Worker> start(const char* module, bool one_queue);
  std::future<Worker> next_of(Spares& spares, const char* module);
  void rest(const std::string& task, Worker reference);

  ForkServer& server_;
  std::once_flag peers_imported_;
  std::mutex mutex_;
  bool has_judged_ = false;
  Spares references_;
  Spares candidates_;
  std::list<Resting> resting_;  ///< the latest first
  std::vector<std::future<void>> ending_;
};

}  // namespace kw
