#pragma once

#include <condition_variable>
#include <cstdint>
#include <limits>
#include <list>
#include <mutex>
#include <stop_token>
#include <string>

#include "judge/process/descriptor.h"

namespace kw {

/// Thrown by a wait whose stop token was signalled.
struct Cancelled {};

enum class GpuUse {
  none,       ///< host work only
  shared,     ///< untimed device work
  exclusive,  ///< timing: nothing else of ours runs on the device
};

/// Takes turns on one GPU among threads, and among processes that share a lock file. Reserve memory first, then lease;
/// hold at most one of each.
class GpuGate {
 public:
  class Lease {
   public:
    /// A worker that keeps the lease for `patience_s` on end has timed out: everyone else is waiting for it.
    Lease(GpuGate& gate, GpuUse use, double patience_s = std::numeric_limits<double>::infinity());
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    /// Lets others have the device while the holder compiles.
    void suspend();
    void resume();

    GpuUse use() const { return use_; }
    double patience_s() const { return patience_s_; }

   private:
    GpuGate& gate_;
    GpuUse use_;
    double patience_s_;
    bool held_ = false;
    Descriptor lock_;
  };

  /// Waits until `bytes` of device memory are free. One that can never fit waits until it is the only one.
  class Reservation {
   public:
    Reservation(GpuGate& gate, int64_t bytes, const std::stop_token& stop = {});
    ~Reservation();
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;

    int64_t bytes() const { return bytes_; }

   private:
    GpuGate& gate_;
    int64_t bytes_;
    Descriptor lock_;
  };

  /// Memory comes when the device is found, and goes and comes with each worker's CUDA context.
  void add_capacity(int64_t bytes);
  int64_t capacity();

  /// Before the first lease or reservation.
  void share_through(std::string lock_file) { lock_file_ = std::move(lock_file); }

 private:
  void enter(GpuUse use);
  void leave(GpuUse use);

  std::string lock_file_;
  std::mutex mutex_;
  std::condition_variable_any changed_;

  // Sharers and timers alternate in batches: all who waited for one batch make up the next.
  double shared_since_ = 0;
  int sharing_ = 0;
  int waiting_to_share_ = 0;
  int64_t shared_batch_ = 0;
  int64_t next_ticket_ = 0;
  int64_t serving_ticket_ = 0;
  int64_t batch_end_ = 0;

  int64_t capacity_ = 0;
  int64_t reserved_ = 0;
  std::list<int> times_overtaken_;  ///< of each waiting reservation, oldest first
};

}  // namespace kw
