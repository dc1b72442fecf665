#include "judge/judge.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <random>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/turnstile.h"
#include "hardware/chip.h"
#include "judge/backends/ascend/ascend_backend.h"
#include "judge/backends/jax/jax_backend.h"
#include "judge/core/judging.h"
#include "judge/core/worker_supply.h"
#include "judge/diagnose/diagnosis.h"
#include "judge/diagnose/tool_output.h"
#include "judge/process/clock.h"
#include "judge/reply/reply.h"

namespace kw {
namespace {

constexpr size_t most_remembered_bytes = size_t{64} << 20;
constexpr size_t longest_quote = 200;
constexpr long many_judgings = 4;
constexpr int64_t bytes_for_a_pair = int64_t{3300} << 20;

std::unique_ptr<const Backend> backend_for(const Task& task, const JudgeOptions& options, const Machine& machine) {
  if (is_jax(task)) return std::make_unique<JaxBackend>();
  const Chip* chip = options.chip.empty() ? nullptr : &chip_named(options.chip);
  if (chip != nullptr && chip->tpu) throw UserError("a TPU runs JAX tasks, and this is a PyTorch task");
  if (chip != nullptr && chip->npu) return std::make_unique<AscendBackend>(*chip, !machine.npu.empty());
  return std::make_unique<TorchBackend>();
}

/// Plain torch.compile launches on one stream, but for cuDNN's own. The text only hints at those: `set_up` starts again
/// where it was wrong.
bool peers_may_need_queues(const Task& task, const JudgeOptions& options) {
  if (options.peers != std::vector{Peer::compile}) return !options.peers.empty();
  return std::ranges::any_of(std::array{"Conv", "conv", "LSTM", "GRU", "RNN"},
                             [&](const char* word) { return task.source.text.find(word) != std::string::npos; });
}

Ruling run_stages(Judging& judging) {
  try {
    set_up(judging);
    run_trials(judging);
    if (judging.options.seeks_failure) return {Status::unsupported, "no trial fails, and it was judged no further"};
    run_timed_rounds(judging);
    judging.backend.check_launches(judging);
    account_for_kernels(judging);
    return {Status::pass, judging.backend.conclude(judging)};
  } catch (const Ruling& ruling) {
    return ruling;
  } catch (const MalformedReply& error) {
    return {Status::crash, fmt::format("a worker's reply makes no sense: {:.200}", error.what())};
  }
}

/// A failed candidate's worker may still say which kernel it was launching.
void list_kernels_after_failure(Judging& judging) {
  const Status status = judging.verdict.status;
  const bool at_fault = status == Status::wrong || status == Status::compile_error || status == Status::runtime_error;
  const bool lacks_gpu = status == Status::unsupported && !judging.on_gpu() && judging.verdict.kernels.empty();
  if (!(at_fault || lacks_gpu) || !judging.workers->candidate.alive()) return;
  const Verdict settled = judging.verdict;
  try {
    judging.backend.list_failed_kernels(judging);
  } catch (...) {  // whatever goes wrong now, the verdict stands
    judging.verdict = settled;
  }
}

std::string line_of(const std::string& code, int number) {
  std::istringstream lines(code);
  std::string line;
  while (number > 0 && std::getline(lines, line)) --number;
  return number > 0 ? "" : line.substr(std::min(line.find_first_not_of(" \t"), line.size()), longest_quote);
}

void explain(Judging& judging) {
  Verdict& verdict = judging.verdict;
  if (judging.options.profile && judging.on_gpu()) inspect_with_tools(judging);
  const auto is_own = [](const KernelProfile& kernel) { return kernel.own; };
  if (std::count_if(verdict.kernels.begin(), verdict.kernels.end(), is_own) == 1) {
    const KernelProfile& only = *std::find_if(verdict.kernels.begin(), verdict.kernels.end(), is_own);
    for (Diagnosis& found : verdict.diagnosis) {
      if (found.kind == "exception" || found.kind == "stale_weights") continue;
      found.kernel = only.name;
      found.line = found.line ? found.line : only.line;
    }
  }
  for (const KernelProfile& kernel : verdict.kernels) {
    if (!kernel.own || (verdict.status != Status::pass && verdict.status != Status::unsupported)) continue;
    for (Diagnosis& found : diagnose_kernel(kernel)) verdict.diagnosis.push_back(std::move(found));
  }
  for (Diagnosis& found : verdict.diagnosis) {
    if (!found.line && describes_wrong_output(found.kind)) found.line = line_of_only_cuda_kernel(judging.code);
    if (found.line) found.code = line_of(judging.code, *found.line);
    judging.backend.reword(found);
  }
  if (verdict.status != Status::pass) {
    verdict.speedup.reset();
    verdict.speedup_interval.reset();
  }
  for (const std::string& gap : judging.machine.sandbox_gaps) judging.note(gap);
}

}  // namespace

struct Judge::State {
  explicit State(ForkServer& fork_server) : server(fork_server), supply(server) {}

  std::optional<TaskLessons> recall(const std::string& key) {
    const std::lock_guard lock(mutex);
    const auto found = tasks.find(key);
    return found == tasks.end() ? std::nullopt : std::optional(found->second);
  }

  void remember(const std::string& key, const TaskLessons& facts) {
    const std::lock_guard lock(mutex);
    if (remembered_bytes > most_remembered_bytes) {
      tasks.clear();
      remembered_bytes = 0;
    }
    if (tasks.insert_or_assign(key, facts).second) remembered_bytes += key.size();
  }

  /// Workers that are reused keep their contexts, which must leave about half of the GPU's memory to the tasks.
  Turnstile& room_for_pairs(const Machine& machine) {
    const std::lock_guard lock(mutex);
    if (!pairs) pairs.emplace(static_cast<int>(std::max<int64_t>(1, machine.memory_bytes / bytes_for_a_pair)));
    return *pairs;
  }

  ForkServer& server;
  std::optional<Turnstile> pairs;
  std::shared_ptr<void> in_progress = std::make_shared<char>();  ///< each judging holds it too
  WorkerSupply supply;
  std::mutex mutex;
  std::unordered_map<std::string, TaskLessons> tasks;
  size_t remembered_bytes = 0;
};

Judge::Judge(ForkServer& server) : state_(std::make_unique<State>(server)) {}
Judge::~Judge() = default;

void Judge::expect_tuned_candidate(const Task& task, const JudgeOptions& options) {
  if (!is_jax(task) && options.peers.empty() && !state_->server.reuses_workers()) state_->supply.prepare(task);
}

Verdict Judge::judge(const Task& task, const Source& candidate, const JudgeOptions& given) {
  JudgeOptions options = given;
  if (!(options.timeout_s > 0)) throw UserError("the timeout must be more than 0 seconds");
  Machine machine = state_->server.machine();
  const std::unique_ptr<const Backend> backend = backend_for(task, options, machine);
  const auto blank_verdict = [&] {
    return Verdict{.device = machine.gpu.empty() ? "interpreter" : machine.gpu,
                   .rules = std::string(name_of(options.rules)),
                   .precision = std::string(name_of(task.precision))};
  };
  if (Verdict verdict = blank_verdict(); !(verdict.message = backend->obstacle(machine)).empty()) return verdict;
  std::unique_lock<Turnstile> turn;
  if (state_->server.reuses_workers() && !machine.gpu.empty()) turn = std::unique_lock(state_->room_for_pairs(machine));
  const std::shared_ptr<void> in_progress = state_->in_progress;
  const double start = steady_seconds();
  std::random_device entropy;
  const std::string task_text = nlohmann::json(task).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const std::string key = fmt::format("{} {} {}", name_of(options.rules), options.chip, task_text);
  const std::optional<TaskLessons> known = state_->recall(key);
  Lessons lessons{.needs_all_queues = peers_may_need_queues(task, options), .of_task = known.value_or(TaskLessons{})};
  const std::optional<std::string> code = code_in_reply(candidate.text, candidate_class(task));
  const bool asks_for_strict = options.reports_strict && options.rules != Rules::strict;
  bool is_retry = false;
  bool has_kept_state = false;
  while (true) {
    backend->adapt(machine, options, lessons);
    Verdict verdict = blank_verdict();
    try {
      Judging judging{*backend, state_->server, machine, task, candidate, options, lessons, verdict, state_->supply};
      judging.code = code.value_or("");
      judging.has_code = code.has_value();
      judging.is_among_many = in_progress.use_count() > many_judgings;
      judging.may_pass_strict = asks_for_strict;
      const bool is_plain = options.peers.empty() && !lessons.needs_all_queues && !lessons.needs_whole_gpu;
      const bool shares = is_plain && !lessons.of_task.needs_own_reference && (known || options.seed);
      judging.seeds.seed(options.seed.value_or(uint64_t{entropy()} << 32 | entropy()));
      judging.lap_start = steady_seconds();
      if (std::exchange(is_retry, true)) verdict.seconds["abandoned"] = judging.lap_start - start;
      judging.workers = backend->start_workers(judging, shares ? key : "");
      judging.workers->reference.cancel_on(options.stop);
      judging.workers->candidate.cancel_on(options.stop);
      judging.lap("starting");
      const Ruling ruling = run_stages(judging);
      verdict.status = ruling.status;
      verdict.message = ruling.message;
      // A worker that has answered has nothing running on the GPU, and one that has not is already gone.
      const bool keeps_lease = judging.reuses_workers() && judging.lease && judging.lease->use() == GpuUse::shared;
      if (!keeps_lease) judging.lease.reset();
      list_kernels_after_failure(judging);
      state_->supply.take_back(judging);
      state_->remember(key, lessons.of_task);
      explain(judging);
      judging.lap("ending");
      if (options.reports_strict)
        verdict.strict_passed = verdict.status == Status::pass && (!asks_for_strict || judging.may_pass_strict);
      has_kept_state = !judging.kept_state().empty();
    } catch (const Retry&) {
      continue;
    } catch (const SharingFailed&) {
      lessons.of_task.needs_own_reference = true;
      continue;
    } catch (const Cancelled&) {
      verdict = {.message = "the judging was cancelled"};
    } catch (const WorkerFailure& failure) {
      verdict.message = fmt::format("a worker could not start: {}", failure.what());
      verdict.log = failure.detail;
    }
    if (has_kept_state && verdict.strict_passed == true) {
      options.rules = Rules::strict;  // which would have loaded other weights
      options.timing_s = 0;
      turn = {};
      verdict.strict_passed = judge(task, candidate, options).status == Status::pass;
    }
    verdict.seconds["total"] = steady_seconds() - start;
    return verdict;
  }
}

}  // namespace kw
