#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "base/turnstile.h"
#include "judge/worker.h"

namespace kw {

/// At most `size` long-lived workers of one kind, lent in the order of asking.
class WorkerPool {
 public:
  class Loan {
   public:
    explicit Loan(WorkerPool& pool);
    ~Loan();
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

    /// Starts a new worker if there is none or it has died.
    Worker& worker();
    /// Ends a worker that can no longer be trusted, such as one whose kernel faulted.
    void discard() { worker_.reset(); }

   private:
    WorkerPool& pool_;
    std::scoped_lock<Turnstile> turn_;
    std::optional<Worker> worker_;
  };

  WorkerPool(ForkServer& server, WorkerSpec spec, int size)
      : server_(server), spec_(std::move(spec)), size_(size), turnstile_(size) {}

  int size() const { return size_; }

 private:
  ForkServer& server_;
  WorkerSpec spec_;
  int size_;
  Turnstile turnstile_;
  std::mutex mutex_;
  std::vector<Worker> idle_;
};

}  // namespace kw
