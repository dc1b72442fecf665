#include "search/worker_pool.h"

namespace kw {

WorkerPool::Loan::Loan(WorkerPool& pool) : pool_(pool) {
  std::unique_lock lock(pool_.mutex_);
  const int64_t ticket = pool_.next_ticket_++;
  pool_.returned_.wait(lock, [&] { return ticket < pool_.admitted_; });
  if (pool_.idle_.empty()) return;
  worker_ = std::move(pool_.idle_.back());
  pool_.idle_.pop_back();
}

WorkerPool::Loan::~Loan() {
  const std::scoped_lock lock(pool_.mutex_);
  if (worker_ && worker_->alive()) pool_.idle_.push_back(std::move(*worker_));
  ++pool_.admitted_;
  pool_.returned_.notify_all();
}

Worker& WorkerPool::Loan::worker() {
  if (!worker_ || !worker_->alive()) worker_ = pool_.server_.spawn(pool_.spec_);
  return *worker_;
}

}  // namespace kw
