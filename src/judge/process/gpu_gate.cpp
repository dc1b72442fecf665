#include "judge/process/gpu_gate.h"

#include "judge/process/clock.h"
#include "judge/process/gpu_locks.h"

namespace kw {
namespace {

// Latecomers may join a batch of sharers for this long, such as one that got the memory which another has just freed.
constexpr double joining_s = 0.6;

// Small reservations may pass a large one that does not fit yet, but not for ever.
constexpr int max_times_overtaken = 12;

}  // namespace

GpuGate::Lease::Lease(GpuGate& gate, GpuUse use, double patience_s) : gate_(gate), use_(use), patience_s_(patience_s) {
  resume();
}

GpuGate::Lease::~Lease() { suspend(); }

void GpuGate::Lease::suspend() {
  unlock(lock_);
  if (held_) gate_.leave(use_);
  held_ = false;
}

void GpuGate::Lease::resume() {
  if (held_) return;
  gate_.enter(use_);
  if (use_ != GpuUse::none) lock_ = lock_turn(gate_.lock_file_, use_ == GpuUse::exclusive);
  held_ = true;
}

void GpuGate::enter(GpuUse use) {
  std::unique_lock lock(mutex_);
  if (use == GpuUse::exclusive) {
    const int64_t ticket = next_ticket_++;
    changed_.wait(lock, [&] { return sharing_ == 0 && serving_ticket_ == ticket; });
    if (ticket >= batch_end_) batch_end_ = next_ticket_;
  } else if (use == GpuUse::shared &&
             (serving_ticket_ == next_ticket_ || (sharing_ > 0 && steady_seconds() < shared_since_ + joining_s))) {
    if (sharing_++ == 0) shared_since_ = steady_seconds();
  } else if (use == GpuUse::shared) {
    ++waiting_to_share_;
    changed_.wait(lock, [&, batch = shared_batch_] { return shared_batch_ != batch; });
  }
}

void GpuGate::leave(GpuUse use) {
  const std::lock_guard lock(mutex_);
  if (use == GpuUse::shared) --sharing_;
  if (use == GpuUse::exclusive && ++serving_ticket_ >= batch_end_) {
    sharing_ = waiting_to_share_;
    waiting_to_share_ = 0;
    ++shared_batch_;
    shared_since_ = steady_seconds();
  }
  changed_.notify_all();
}

GpuGate::Reservation::Reservation(GpuGate& gate, int64_t bytes, const std::stop_token& stop)
    : gate_(gate), bytes_(bytes) {
  if (bytes == 0) return;
  std::unique_lock lock(gate.mutex_);
  std::list<int>& queue = gate.times_overtaken_;
  const auto place = queue.insert(queue.end(), 0);
  const bool is_served = gate.changed_.wait(lock, stop, [&] {
    const bool fits = gate.reserved_ == 0 || gate.reserved_ + bytes <= gate.capacity_;
    return fits && (place == queue.begin() || queue.front() < max_times_overtaken);
  });
  if (place != queue.begin()) ++queue.front();
  queue.erase(place);
  gate.changed_.notify_all();
  if (!is_served) throw Cancelled{};
  gate.reserved_ += bytes;
  const int64_t capacity = gate.capacity_;
  lock.unlock();
  lock_ = lock_memory(gate.lock_file_, bytes, capacity, stop);
}

GpuGate::Reservation::~Reservation() {
  unlock(lock_);
  const std::lock_guard lock(gate_.mutex_);
  gate_.reserved_ -= bytes_;
  gate_.changed_.notify_all();
}

void GpuGate::add_capacity(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  capacity_ += bytes;
  changed_.notify_all();
}

int64_t GpuGate::capacity() {
  const std::lock_guard lock(mutex_);
  return capacity_;
}

}  // namespace kw
