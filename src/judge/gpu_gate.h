#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace kw {

enum class GpuUse {
  none,       ///< host work only
  shared,     ///< untimed device work
  exclusive,  ///< timing: nothing else of ours runs on the device
};

/// Takes turns on one GPU among this process's threads. Reserve memory first, then lease; hold at most one of each.
class GpuGate {
 public:
  class Lease {
   public:
    Lease(GpuGate& gate, GpuUse use);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    /// Lets others have the device while the holder compiles.
    void suspend();
    void resume();

   private:
    GpuGate& gate_;
    GpuUse use_;
    bool held_ = false;
  };

  /// Waits until `bytes` of device memory are free. More than the capacity means all of it.
  class Reservation {
   public:
    Reservation(GpuGate& gate, int64_t bytes);
    ~Reservation();
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;

    int64_t bytes() const { return bytes_; }

   private:
    GpuGate& gate_;
    int64_t bytes_;
  };

  explicit GpuGate(int64_t capacity_bytes) : capacity_(capacity_bytes), free_(capacity_bytes) {}

  int64_t capacity() const { return capacity_; }

 private:
  void enter(GpuUse use);
  void leave(GpuUse use);

  std::mutex mutex_;
  std::condition_variable changed_;
  int sharing_ = 0;
  int waiting_to_share_ = 0;
  int64_t shared_phase_ = 0;
  int64_t next_exclusive_ = 0;
  int64_t serving_exclusive_ = 0;
  int64_t capacity_;
  int64_t free_;
  int64_t next_reservation_ = 0;
  int64_t serving_reservation_ = 0;
  int overtaken_ = 0;
  int waiting_reservations_ = 0;
};

}  // namespace kw
