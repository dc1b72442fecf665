#include "judge/judge.h"

#include <fmt/core.h>

#include <deque>
#include <future>
#include <mutex>
#include <random>
#include <thread>

#include "base/error.h"
#include "hardware/chip.h"
#include "judge/clock.h"
#include "judge/diagnosis.h"
#include "judge/judging.h"
#include "judge/npu_judging.h"
#include "judge/pallas.h"
#include "judge/pallas_diagnosis.h"

namespace kw {
namespace {

constexpr double start_timeout_s = 120;
constexpr size_t spare_pairs = 2;
constexpr int64_t unhurried_bytes = int64_t{1} << 30;

/// The driver makes and ends contexts one at a time, and one with a single hardware queue takes under half as long.
WorkerPair start_pair(ForkServer& server, bool one_queue) {
  WorkerPair pair{server.spawn({.module = "kernelwright.worker.reference"}),
                  server.spawn({.module = "kernelwright.worker.candidate"})};
  const auto start = [&](Worker& worker) { worker.call("start", {{"one_queue", one_queue}}, start_timeout_s); };
  const auto warm_up = [](Worker& worker) {
    worker.call("warm_up", {}, start_timeout_s);
    worker.reset_busy_time();
  };
  // Making a context stalls the whole device, and loading kernels slows other processes' launches by a third.
  const GpuGate::Lease lease(server.gpu(), GpuUse::shared);
  start(pair.reference);
  auto loading = std::async(std::launch::async, warm_up, std::ref(pair.reference));
  start(pair.candidate);
  warm_up(pair.candidate);
  loading.get();
  return pair;
}

void end_both(WorkerPair& pair) {
  const std::jthread beside([&] { const Worker doomed = std::move(pair.candidate); });
  const Worker doomed = std::move(pair.reference);
}

Ruling run_stages(Judging& judging) {
  try {
    if (judging.verdict.jax) check_pallas_candidate(judging);
    set_up(judging);
    run_trials(judging);
    run_timed_rounds(judging);
    check_npu_limits(judging);
    account_for_kernels(judging);
    if (npu_of(judging) != nullptr) return conclude_for_npu(judging);
  } catch (const Ruling& ruling) {
    return ruling;
  } catch (const nlohmann::json::exception& error) {
    return {Status::crash, fmt::format("a worker's reply makes no sense: {:.200}", error.what())};
  }
  if (judging.verdict.jax) return {Status::pass, jax_pass_message(judging)};
  if (!judging.on_gpu())
    return {Status::pass, "correct in Triton's interpreter; there is no GPU, so nothing was timed"};
  return {Status::pass,
          fmt::format("correct, and {:.2f}× as fast as eager PyTorch", judging.verdict.speedup.value_or(0))};
}

/// A failed candidate's worker may still say which kernel it was launching.
void list_kernels_after_failure(Judging& judging) {
  const Status status = judging.verdict.status;
  const bool at_fault = status == Status::wrong || status == Status::compile_error || status == Status::runtime_error;
  const bool lacks_gpu = status == Status::unsupported && !judging.on_gpu() && judging.verdict.kernels.empty();
  if (!(at_fault || lacks_gpu) || !judging.workers->candidate.alive()) return;
  if (npu_of(judging) != nullptr && !judging.verdict.kernels.empty()) return;
  const Verdict settled = judging.verdict;
  try {
    list_triton_kernels(judging);
  } catch (...) {  // whatever goes wrong now, the verdict stands
    judging.verdict = settled;
  }
}

void explain(Judging& judging) {
  Verdict& verdict = judging.verdict;
  if (judging.options.profile && judging.on_gpu()) inspect_with_tools(judging);
  const auto is_own = [](const KernelProfile& kernel) { return kernel.own; };
  if (std::count_if(verdict.kernels.begin(), verdict.kernels.end(), is_own) == 1) {
    const KernelProfile& only = *std::find_if(verdict.kernels.begin(), verdict.kernels.end(), is_own);
    for (Diagnosis& found : verdict.diagnosis) {
      found.kernel = only.name;
      found.line = found.line ? found.line : only.line;
    }
  }
  for (const KernelProfile& kernel : verdict.kernels) {
    for (Diagnosis& found : kernel.own ? diagnose_kernel(kernel) : std::vector<Diagnosis>{})
      verdict.diagnosis.push_back(std::move(found));
  }
  if (verdict.jax) std::for_each(verdict.diagnosis.begin(), verdict.diagnosis.end(), reword_for_pallas);
  if (verdict.status != Status::pass) {
    verdict.speedup.reset();
    verdict.speedup_interval.reset();
  }
  for (const std::string& gap : judging.machine.sandbox_gaps) judging.note(gap);
}

}  // namespace

struct Judge::State {
  /// A CUDA context takes half a second to make, so from the second candidate on workers are made ahead.
  WorkerPair take_pair(bool with_peers, bool one_queue) {
    // Inductor is imported in the server only once someone needs it, and workers forked before that lack it.
    if (with_peers) std::call_once(peers_imported, [&] { server.spawn({.module = "kernelwright.worker.peers"}); });
    std::future<WorkerPair> taken;
    if (one_queue && !server.machine().gpu.empty()) {
      const std::lock_guard lock(mutex);
      if (!spares.empty()) {
        taken = std::move(spares.front());
        spares.pop_front();
      }
      while (has_judged && spares.size() < spare_pairs) {
        spares.push_back(std::async(std::launch::async, start_pair, std::ref(server), true));
      }
      has_judged = true;
    }
    return taken.valid() ? taken.get() : start_pair(server, one_queue);
  }

  /// Ending a context is slow too, and also stalls the device. Nobody need wait for it, unless it holds much memory.
  void end_pair(Judging& judging) {
    if (judging.reservation && judging.reservation->bytes() > unhurried_bytes) {
      judging.take_gpu(GpuUse::shared);
      end_both(*judging.workers);
      judging.reservation.reset();
      std::this_thread::sleep_for(std::chrono::milliseconds(5));  // for the memory's next user to join this batch
      judging.lease.reset();
    } else if (judging.on_gpu()) {
      judging.lease.reset();
      auto next = std::async(std::launch::async, [this, pair = std::move(*judging.workers)]() mutable {
        const GpuGate::Lease lease(server.gpu(), GpuUse::shared);
        end_both(pair);
      });
      const std::lock_guard lock(mutex);
      std::erase_if(
          ending, [](const auto& done) { return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
      ending.push_back(std::move(next));
    } else {
      end_both(*judging.workers);
    }
  }

  ForkServer& server;
  std::once_flag peers_imported;
  std::mutex mutex;
  bool has_judged = false;
  std::deque<std::future<WorkerPair>> spares;
  std::vector<std::future<void>> ending;
};

Judge::Judge(ForkServer& server) : state_(new State{server}) {}
Judge::~Judge() = default;

Verdict Judge::judge(const Task& task, const Source& candidate, const JudgeOptions& given) {
  JudgeOptions options = given;
  const bool is_for_jax = is_jax(task);
  if (!options.chip.empty() && chip_named(options.chip).tpu && !is_for_jax) {
    throw UserError("a TPU runs JAX tasks, and this is a PyTorch task");
  }
  if (!(options.timeout_s > 0)) throw UserError("the timeout must be more than 0 seconds");
  Machine machine = state_->server.machine();
  if (is_for_jax && machine.jax.empty()) return {.message = std::string(kInstallJax)};
  const double start = steady_seconds();
  std::random_device entropy;
  Lessons lessons{.needs_all_queues = !options.peers.empty() || is_for_jax};
  bool is_retry = false;
  while (true) {
    if (is_for_jax) adapt_to_jax(machine, options, lessons);
    Verdict verdict{.device = machine.gpu.empty() ? "interpreter" : machine.gpu,
                    .rules = std::string(name_of(options.rules)),
                    .precision = std::string(name_of(task.precision))};
    if (is_for_jax) verdict.jax = JaxRecord{machine.jax};
    try {
      Judging judging{state_->server, machine, task, candidate, options, lessons, verdict};
      judging.code = extract_code(candidate.text, candidate_class(task));
      judging.seeds.seed(options.seed.value_or(uint64_t{entropy()} << 32 | entropy()));
      judging.lap_start = steady_seconds();
      if (std::exchange(is_retry, true)) verdict.seconds["abandoned"] = judging.lap_start - start;
      judging.workers = is_for_jax
                            ? start_jax_workers(judging)
                            : state_->take_pair(!options.peers.empty() && judging.on_gpu(), !lessons.needs_all_queues);
      judging.workers->reference.cancel_on(options.stop);
      judging.workers->candidate.cancel_on(options.stop);
      judging.lap("starting");
      const Ruling ruling = run_stages(judging);
      verdict.status = ruling.status;
      verdict.message = ruling.message;
      // A worker that has answered has nothing running on the GPU, and one that has not is already gone.
      judging.lease.reset();
      list_kernels_after_failure(judging);
      state_->end_pair(judging);
      explain(judging);
      judging.lap("ending");
    } catch (const Retry&) {
      continue;
    } catch (const Cancelled&) {
      verdict = {.message = "the judging was cancelled"};
    } catch (const WorkerFailure& failure) {
      verdict.message = fmt::format("a worker could not start: {}", failure.what());
      verdict.log = failure.detail;
    }
    verdict.seconds["total"] = steady_seconds() - start;
    return verdict;
  }
}

}  // namespace kw
