#include "judge/core/worker_supply.h"

#include <thread>

#include "judge/process/clock.h"
#include "judge/protocol/torch.h"

namespace kw {
namespace {

constexpr const char* reference_module = "kernelwright.worker.reference";
constexpr const char* candidate_module = "kernelwright.worker.candidate";
constexpr double start_timeout_s = 120;
constexpr size_t spare_workers = 2;
constexpr size_t spare_workers_for_groups = 6;
constexpr int most_seats = 16;
constexpr size_t most_idle = 2;
constexpr int most_served = 500;  // every kernel that a worker has loaded stays in its memory
constexpr double longest_rest_s = 30;
constexpr int64_t unhurried_bytes = int64_t{1} << 30;

WorkerSpec with_tuners_cache(const Task& task) {
  return {.module = candidate_module, .fills_kernel_cache = true, .task = task.source.text};
}

void end_both(WorkerPair& pair) {
  const std::jthread beside([&] { pair.candidate.end(); });
  pair.reference.end();
}

}  // namespace

/// The driver makes and ends contexts one at a time, and one with a single hardware queue takes under half as long.
std::future<Worker> WorkerSupply::start(const WorkerSpec& spec, bool one_queue) {
  return std::async(std::launch::async, [this, spec, one_queue] {
    Worker worker = server_.spawn(spec);
    // Making a context stalls the whole device, and loading kernels slows other processes' launches by a third.
    const GpuGate::Lease lease(server_.gpu(), GpuUse::shared);
    ask(worker, protocol::StartTorch{one_queue}, start_timeout_s);
    ask(worker, protocol::WarmUp{}, start_timeout_s);
    worker.reset_accounts();
    return worker;
  });
}

std::future<Worker> WorkerSupply::next_of(Spares& spares, const char* module, bool one_queue, size_t ahead) {
  if (!one_queue || server_.machine().gpu.empty()) return start({module}, one_queue);
  while (spares.size() <= (has_judged_ ? ahead : 0)) spares.push_back(start({module}, true));
  std::future<Worker> next = std::move(spares.front());
  spares.pop_front();
  return next;
}

ReferenceWorker WorkerSupply::seat_for(const std::string& key) {
  const auto table = std::find_if(tables_.begin(), tables_.end(), [&](const Table& it) {
    return it.key == key && it.reference->is_open && (!it.free_seats.empty() || it.seats < most_seats);
  });
  if (table == tables_.end()) {
    tables_.push_front({key, std::make_shared<SharedReference>()});
    tables_.front().reference->starting = next_of(references_, reference_module, true, spare_workers);
  } else {
    tables_.splice(tables_.begin(), tables_, table);
  }
  Table& taken = tables_.front();
  taken.used_s = steady_seconds();
  if (taken.free_seats.empty()) return {taken.reference, taken.seats++};
  const int seat = taken.free_seats.back();
  taken.free_seats.pop_back();
  return {taken.reference, seat};
}

void WorkerSupply::prepare(const Task& task) {
  std::optional<Prepared> other(
      {task.source.text, start({reference_module}, true), start(with_tuners_cache(task), true)});
  const std::lock_guard lock(mutex_);
  prepared_.swap(other);
}

WorkerPair WorkerSupply::take_reused(const Task& task) {
  std::unique_lock lock(mutex_);
  if (!resting_.empty()) {
    auto chosen = std::ranges::find(resting_, task.source.text, &Resting::task);
    if (chosen == resting_.end()) chosen = resting_.begin();
    WorkerPair pair = std::move(chosen->pair);
    resting_.erase(chosen);
    return pair;
  }
  lock.unlock();
  std::future<Worker> reference = start({reference_module}, true);
  std::future<Worker> candidate = start({candidate_module}, true);
  WorkerPair pair{ReferenceWorker(reference.get()), candidate.get(), 0};
  const GpuGate::Lease lease(server_.gpu(), GpuUse::shared);
  ask(pair.candidate, protocol::StartProfiler{}, start_timeout_s);
  pair.candidate.reset_accounts();
  return pair;
}

bool WorkerSupply::keep_for_reuse(Judging& judging) {
  WorkerPair& pair = *judging.workers;
  if (!pair.served || ++*pair.served == most_served || !pair.candidate.alive() || !pair.reference.alive()) return false;
  if (!judging.lease) judging.take_gpu(GpuUse::shared);
  try {
    for (Worker* worker : {&pair.candidate, &pair.reference.own()}) {
      worker->thaw();
      worker->unpin();
      ask(*worker, protocol::Forget{}, start_timeout_s);
      worker->reset_accounts();
    }
  } catch (const WorkerFailure&) {
    return false;
  }
  judging.lease.reset();
  judging.reservation.reset();
  const std::lock_guard lock(mutex_);
  resting_.push_back({judging.task.source.text, std::move(pair)});
  judging.workers.reset();
  return true;
}

WorkerPair WorkerSupply::take(const std::string& key, const Task& task, const JudgeOptions& options, bool one_queue) {
  const bool with_peers = !options.peers.empty() && !server_.machine().gpu.empty();
  // Inductor is imported in the server only once someone needs it, and workers forked before that lack it.
  if (with_peers) std::call_once(peers_imported_, [&] { server_.spawn({.module = "kernelwright.worker.peers"}); });
  std::optional<ReferenceWorker> seated;
  std::future<Worker> reference;
  std::future<Worker> candidate;
  {
    const std::lock_guard lock(mutex_);
    if (options.uses_tuners_cache && one_queue && !with_peers && prepared_ && prepared_->task == task.source.text) {
      reference = std::move(prepared_->reference);
      candidate = std::move(prepared_->candidate);
      prepared_.reset();
    } else if (key.empty()) {
      reference = next_of(references_, reference_module, one_queue, spare_workers);
    } else {
      seated = seat_for(key);
    }
    const size_t ahead = seated && seated->is_in_group() ? spare_workers_for_groups : spare_workers;
    if (!candidate.valid()) {
      candidate = options.uses_tuners_cache ? start(with_tuners_cache(task), one_queue)
                                            : next_of(candidates_, candidate_module, one_queue, ahead);
    }
    has_judged_ = true;
  }
  return {seated ? *std::move(seated) : ReferenceWorker(reference.get()), candidate.get()};
}

void WorkerSupply::give_up_seat(ReferenceWorker reference) {
  const std::lock_guard lock(mutex_);
  for (Table& table : tables_) {
    if (table.reference == reference.shared()) table.free_seats.push_back(reference.seat());
  }
}

void WorkerSupply::end_idle(size_t kept) {
  std::list<Table> ended;
  {
    const std::lock_guard lock(mutex_);
    for (auto next = tables_.begin(); next != tables_.end();) {
      const auto table = next++;
      if (table->reference.use_count() > 1) continue;
      const bool is_kept = kept > 0 && table->reference->is_open && steady_seconds() < table->used_s + longest_rest_s;
      is_kept ? void(--kept) : ended.splice(ended.end(), tables_, table);
    }
  }
  // One that is still starting needs a lease of its own.
  for (const Table& table : ended) {
    if (table.reference->starting.valid()) table.reference->starting.wait();
  }
  const GpuGate::Lease lease(server_.gpu(), ended.empty() ? GpuUse::none : GpuUse::shared);
  ended.clear();
}

void WorkerSupply::take_back(Judging& judging) {
  if (!judging.workers || keep_for_reuse(judging)) return;
  // Nobody need wait for the end of a context, unless it holds much memory.
  if (judging.reservation && judging.reservation->bytes() > unhurried_bytes) {
    judging.take_gpu(GpuUse::shared);
    end_both(*judging.workers);
    judging.reservation.reset();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));  // for the memory's next user to join this batch
    judging.lease.reset();
    return;
  }
  judging.lease.reset();
  auto end = [this, pair = *std::move(judging.workers), on_gpu = judging.on_gpu()]() mutable {
    {
      const GpuGate::Lease lease(server_.gpu(), on_gpu ? GpuUse::shared : GpuUse::none);
      end_both(pair);
    }
    give_up_seat(std::move(pair.reference));  // only now that its candidate can no longer reach the seat's memory
    end_idle(most_idle);
  };
  judging.workers.reset();
  if (!judging.on_gpu()) return end();
  std::future<void> next = std::async(std::launch::async, std::move(end));
  const std::lock_guard lock(mutex_);
  std::erase_if(ending_,
                [](const auto& done) { return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
  ending_.push_back(std::move(next));
}

}  // namespace kw
