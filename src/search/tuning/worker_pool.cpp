#include "search/tuning/worker_pool.h"

#include <algorithm>

namespace kw {
namespace {

/// For each worker that may be at work. Tasks take turns, and each should find its own worker again.
constexpr int kIdleWorkers = 3;

}  // namespace

WorkerPool::Loan::Loan(WorkerPool& pool, const Task& task)
    : pool_(pool), task_(pool.owner_of(task)), place_(pool.places_, task.source.text) {
  std::list<Idle> surplus;
  {
    const std::scoped_lock lock(pool_.mutex_);
    std::list<Idle>& idle = pool_.idle_;
    const auto own = std::find_if(idle.begin(), idle.end(), [&](const Idle& it) { return it.task == task_; });
    if (own != idle.end()) {
      worker_ = std::move(own->worker);
      idle.erase(own);
    } else if (std::ssize(idle) > int64_t{kIdleWorkers} * pool_.size_) {
      surplus.splice(surplus.end(), idle, std::prev(idle.end()));
    }
  }
  pool_.end(std::move(surplus));
}

WorkerPool::Loan::~Loan() {
  const std::scoped_lock lock(pool_.mutex_);
  if (worker_ && worker_->alive()) pool_.idle_.push_front({task_, std::move(*worker_)});
}

Worker& WorkerPool::Loan::worker() {
  if (!worker_ || !worker_->alive()) {
    WorkerSpec spec = pool_.spec_;
    spec.task = task_;
    worker_ = pool_.server_.spawn(spec);
  }
  return *worker_;
}

const std::string& WorkerPool::owner_of(const Task& task) const {
  static const std::string kAll = "Kernelwright's own tasks";
  return server_.reuses_workers() ? kAll : task.source.text;
}

void WorkerPool::dismiss(const Task& task) {
  std::list<Idle> dismissed;
  {
    const std::scoped_lock lock(mutex_);
    for (auto it = idle_.begin(); it != idle_.end();) {
      if (const auto one = it++; one->task == task.source.text) dismissed.splice(dismissed.end(), idle_, one);
    }
  }
  end(std::move(dismissed));
}

void WorkerPool::end(std::list<Idle> workers) {
  if (workers.empty()) return;
  // Ending a CUDA context disturbs whoever is timing.
  const GpuGate::Lease lease(server_.gpu(), spec_.uses_gpu ? GpuUse::shared : GpuUse::none);
  workers.clear();
}

}  // namespace kw
