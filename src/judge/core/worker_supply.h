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
  WorkerPair take(const std::string& key, bool with_peers, bool one_queue);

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

  using Spares = std::deque<std::future<Worker>>;

  std::future<Worker> start(const char* module, bool one_queue);
  std::future<Worker> next_of(Spares& spares, const char* module, bool one_queue, size_t ahead);
  ReferenceWorker seat_for(const std::string& key);
  void give_up_seat(ReferenceWorker reference);
  void end_idle(size_t kept);

  ForkServer& server_;
  std::once_flag peers_imported_;
  std::mutex mutex_;
  bool has_judged_ = false;
  Spares references_;
  Spares candidates_;
  std::list<Table> tables_;  ///< the latest first
  std::vector<std::future<void>> ending_;
};

}  // namespace kw
