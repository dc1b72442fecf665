#include "search/worker_pool.h"

namespace kw {

WorkerPool::Loan::Loan(WorkerPool& pool) : pool_(pool), turn_(pool.turnstile_) {
  const std::scoped_lock lock(pool_.mutex_);
  if (pool_.idle_.empty()) return;
  worker_ = std::move(pool_.idle_.back());
  pool_.idle_.pop_back();
}

WorkerPool::Loan::~Loan() {
  const std::scoped_lock lock(pool_.mutex_);
  if (worker_ && worker_->alive()) pool_.idle_.push_back(std::move(*worker_));
}

Worker& WorkerPool::Loan::worker() {
  if (!worker_ || !worker_->alive()) worker_ = pool_.server_.spawn(pool_.spec_);
  return *worker_;
}

}  // namespace kw
