#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "base/fair_share.h"
#include "judge/options.h"
#include "judge/process/worker.h"

namespace kw {

/// At most `size` workers of one kind at work, shared evenly among the tasks that ask. A task's code can
/// change the worker that runs it and what that worker can write, so each worker, with its kernel cache, serves one
/// task only, unless the server reuses workers.
class WorkerPool {
 public:
  class Loan {
   public:
    Loan(WorkerPool& pool, const Task& task);
    ~Loan();
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

    /// Starts a new worker if there is none or it has died.
    Worker& worker();
    /// Ends a worker that can no longer be trusted, such as one whose kernel faulted.
    void discard() { worker_.reset(); }

   private:
    WorkerPool& pool_;
    const std::string& task_;
    FairShare::Place place_;
    std::optional<Worker> worker_;
  };

  WorkerPool(ForkServer& server, WorkerSpec spec, int size)
      : server_(server), spec_(std::move(spec)), size_(size), places_(size) {}

  int size() const { return size_; }

  /// Ends the idle workers of a task that needs them no more.
  void dismiss(const Task& task);

 private:
  struct Idle {
    std::string task;
    Worker worker;
  };

  const std::string& owner_of(const Task& task) const;
  void end(std::list<Idle> workers);

  ForkServer& server_;
  WorkerSpec spec_;
  int size_;
  FairShare places_;
  std::mutex mutex_;
  std::list<Idle> idle_;  ///< the last to be used comes first
};

}  // namespace kw
