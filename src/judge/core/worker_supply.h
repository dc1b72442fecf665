#pragma once

#include <deque>
#include <future>
#include <list>
#include <mutex>

#include "judge/core/judging.h"

namespace kw {

/// Starts and ends the judge's workers. Making a CUDA context is slow and stalls the device, and so is ending one, so
/// workers are made ahead and ended behind, and the candidates of one task share a reference. Thread-safe.
class WorkerSupply {
 public:
  explicit WorkerSupply(ForkServer& server) : server_(server) {}

  /// Those who give the same `key` may share the reference's worker. With an empty one, it is the caller's own.
  WorkerPair take(const std::string& key, const Task& task, const JudgeOptions& options, bool one_queue);

  /// Starts the workers that `take` will give for a tuned candidate of this task, with one queue.
  void prepare(const Task& task);

  /// Where the server reuses workers: the pair that served the task last, whose kernels are built, else any.
  WorkerPair take_reused(const Task& task);

  void take_back(Judging& judging);

  /// Ends the shared references that nobody is using, for one who needs their memory.
  void free_memory() { end_idle(0); }

 private:
  struct Table {
    std::string key;
    std::shared_ptr<SharedReference> reference;
    std::vector<int> free_seats;  ///< one that is not given back in good order is never used again
    int seats = 0;
    double used_s = 0;
  };

  struct Prepared {
    std::string task;
    std::future<Worker> reference;
    std::future<Worker> candidate;
  };

  struct Resting {
    std::string task;
    WorkerPair pair;
  };

  using Spares = std::deque<std::future<Worker>>;

  std::future<Worker> start(const WorkerSpec& spec, bool one_queue);
  std::future<Worker> next_of(Spares& spares, const char* module, bool one_queue, size_t ahead);
  ReferenceWorker seat_for(const std::string& key);
  bool keep_for_reuse(Judging& judging);
  void give_up_seat(ReferenceWorker reference);
  void end_idle(size_t kept);

  ForkServer& server_;
  std::once_flag peers_imported_;
  std::mutex mutex_;
  bool has_judged_ = false;
  Spares references_;
  Spares candidates_;
  std::optional<Prepared> prepared_;
  std::list<Resting> resting_;  ///< the longest at rest first
  std::list<Table> tables_;     ///< the latest first
  std::vector<std::future<void>> ending_;
};

}  // namespace kw
