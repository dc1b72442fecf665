#include "judge/worker_supply.h"

#include <thread>

#include "judge/clock.h"

namespace kw {
namespace {

constexpr const char* reference_module = "kernelwright.worker.reference";
constexpr const char* candidate_module = "kernelwright.worker.candidate";
constexpr double start_timeout_s = 120;
constexpr size_t spare_workers = 2;
constexpr size_t most_resting = 8;
constexpr double longest_rest_s = 30;
constexpr int64_t unhurried_bytes = int64_t{1} << 30;

void end_both(WorkerPair& pair) {
  const std::jthread beside([&] { pair.candidate.end(); });
  pair.reference.end();
}

}  // namespace

/// The driver makes and ends contexts one at a time, and one with a single hardware queue takes under half as long.
std::future<Worker> WorkerSupply::start(const char* module, bool one_queue) {
  return std::async(std::launch::async, [this, module, one_queue] {
    Worker worker = server_.spawn({.module = module});
    // Making a context stalls the whole device, and loading kernels slows other processes' launches by a third.
    const GpuGate::Lease lease(server_.gpu(), GpuUse::shared);
    worker.call("start", {{"one_queue", one_queue}}, start_timeout_s);
    worker.call("warm_up", {}, start_timeout_s);
    worker.reset_busy_time();
    return worker;
  });
}

std::future<Worker> WorkerSupply::next_of(Spares& spares, const char* module) {
  do {
    spares.push_back(start(module, true));
  } while (has_judged_ && spares.size() <= spare_workers);
  std::future<Worker> next = std::move(spares.front());
  spares.pop_front();
  return next;
}

WorkerPair WorkerSupply::take(const std::string& task, bool with_peers, bool one_queue) {
  // Inductor is imported in the server only once someone needs it, and workers forked before that lack it.
  if (with_peers) std::call_once(peers_imported_, [&] { server_.spawn({.module = "kernelwright.worker.peers"}); });
  const bool has_spares = one_queue && !server_.machine().gpu.empty();
  std::optional<Worker> rested;
  std::future<Worker> reference;
  std::future<Worker> candidate;
  {
    const std::lock_guard lock(mutex_);
    const auto kept =
        std::find_if(resting_.begin(), resting_.end(), [&](const Resting& it) { return it.task == task; });
    if (kept != resting_.end()) {
      rested = std::move(kept->worker);
      resting_.erase(kept);
    } else {
      reference = has_spares ? next_of(references_, reference_module) : start(reference_module, one_queue);
    }
    candidate = has_spares ? next_of(candidates_, candidate_module) : start(candidate_module, one_queue);
    has_judged_ = true;
  }
  return {rested ? *std::move(rested) : reference.get(), candidate.get()};
}

void WorkerSupply::rest(const std::string& task, Worker reference) {
  try {
    reference.cancel_on({});
    reference.unpin();
    reference.call("rest", {}, start_timeout_s);
  } catch (const WorkerFailure&) {
    return;
  }
  std::list<Resting> ended;
  const std::lock_guard lock(mutex_);
  resting_.push_front({task, steady_seconds(), std::move(reference)});
  while (resting_.size() > most_resting || resting_.back().since_s < steady_seconds() - longest_rest_s)
    ended.splice(ended.end(), resting_, std::prev(resting_.end()));
}

void WorkerSupply::end_resting() {
  std::list<Resting> ended;
  {
    const std::lock_guard lock(mutex_);
    ended.swap(resting_);
  }
  const GpuGate::Lease lease(server_.gpu(), ended.empty() ? GpuUse::none : GpuUse::shared);
  ended.clear();
}

void WorkerSupply::take_back(Judging& judging, const std::string& task) {
  if (!judging.workers) return;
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
  auto end = [this, task, pair = *std::move(judging.workers), on_gpu = judging.on_gpu()]() mutable {
    const GpuGate::Lease lease(server_.gpu(), on_gpu ? GpuUse::shared : GpuUse::none);
    if (task.empty() || !pair.reference.alive()) return end_both(pair);
    pair.candidate.end();  // first, since it can still reach the memory that the next candidate will get
    rest(task, std::move(pair.reference));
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
