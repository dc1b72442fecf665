#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace kw {

/// Lets a fixed number of threads in at once, in the order of their arrival. Hold it with std::scoped_lock.
class Turnstile {
 public:
  explicit Turnstile(int places) : admitted_(places) {}

  void lock() {
    std::unique_lock guard(mutex_);
    const int64_t ticket = next_ticket_++;
    left_.wait(guard, [&] { return ticket < admitted_; });
  }

  void unlock() {
    const std::scoped_lock guard(mutex_);
    ++admitted_;
    left_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable left_;
  int64_t next_ticket_ = 0;
  int64_t admitted_;  ///< tickets below this may enter
};

}  // namespace kw
