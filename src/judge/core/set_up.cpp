#include <fmt/core.h>

#include <algorithm>
#include <future>
#include <utility>

#include "judge/core/backend.h"
#include "judge/core/worker_supply.h"

namespace kw {
namespace {

constexpr int64_t mebibyte = int64_t{1} << 20;
constexpr int64_t gibibyte = int64_t{1} << 30;
constexpr int64_t max_interpreted_bytes = 64 * mebibyte;
constexpr int64_t round_bytes = 2 * gibibyte;
constexpr int64_t most_shared_bytes = gibibyte;
constexpr int max_slots = 17;
constexpr int64_t enough_slots = 5;
constexpr double drawn_bytes_per_s = 2e10;
constexpr int many_kernels = 4;

TaskSizes sizes_from(const protocol::Footprint& found) {
  TaskSizes sizes{found};
  for (int64_t* bytes : {&sizes.input_bytes, &sizes.state_bytes, &sizes.output_bytes, &sizes.peak_bytes}) {
    *bytes = std::clamp<int64_t>(*bytes, 0, int64_t{1} << 50);
  }
  if (!sizes.complete) {
    sizes.output_bytes = 12 * sizes.input_bytes;
    sizes.peak_bytes = 4 * sizes.input_bytes;
  }
  return sizes;
}

/// The run on fake tensors may have ended early, so the real one adds its own.
void note_operators(Judging& judging, const protocol::Names& names) {
  TaskSizes& sizes = judging.sizes;
  for (const std::string& name : names) {
    const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
    judging.operators.insert(name);
    sizes.has_convolution |= has("convolution");
    sizes.has_matmul |= name.ends_with("mm") || has("attention") || has("rnn");
    sizes.is_recurrent |= has("rnn") || has("lstm") || has("gru");
  }
}

/// The shared slots and the reference's copy of the outputs; the state in both workers, between them and as first
/// built; the reference at work; and the candidate at work or the float64 run, which never coincide.
int64_t memory_needed(const TaskSizes& sizes, int slots) {
  const int64_t whole_truth = 2 * (sizes.input_bytes + sizes.state_bytes + sizes.peak_bytes);
  const int64_t truth = sizes.keeps_batch ? 2 * sizes.state_bytes + whole_truth / 8 : whole_truth;
  // cuDNN's workspace holds a convolution's input and output in another layout.
  const int64_t workspace = sizes.has_convolution ? sizes.input_bytes + sizes.peak_bytes : 0;
  return workspace + slots * (sizes.input_bytes + 2 * sizes.output_bytes) + 4 * sizes.state_bytes +
         std::max(sizes.input_bytes, sizes.peak_bytes) + std::max(sizes.peak_bytes + sizes.input_bytes / 2, truth) +
         gibibyte / 2;
}

/// The calls in a round. Long rounds of large calls would not fit a short timing, and would only take memory.
int slots_for(int64_t call_bytes, double timing_s) {
  const int64_t fitting = round_bytes / call_bytes;
  const auto useful = static_cast<int64_t>(timing_s * drawn_bytes_per_s) / call_bytes;
  return static_cast<int>(std::clamp<int64_t>(std::min(fitting, std::max(useful, enough_slots)), 1, max_slots));
}

void load_candidate(Judging& judging) {
  judging.backend.ready_candidate(judging);
  const protocol::Loaded loaded =
      ask(judging.workers->candidate, protocol::Load{judging.task, judging.code, judging.candidate.name},
          judging.options.timeout_s);
  judging.autotunes = loaded.autotunes;
  judging.kernel_count = loaded.kernels.value_or(0);
}

/// Runs the candidate's host work beside the reference's. A fault of the task comes first.
void side_by_side(Judging& judging, const std::function<void()>& candidate, const std::function<void()>& reference) {
  std::future<void> running = std::async(std::launch::async, candidate);
  reference();
  try {
    running.get();
  } catch (const WorkerFailure& failure) {
    judging.blame_candidate(failure, true);
  }
}

void prepare_reference(Judging& judging) {
  const protocol::Prepared found = judging.ask_reference(protocol::Prepare{judging.task});
  judging.sizes = sizes_from(found);
  note_operators(judging, found.operators);
  if (judging.on_gpu() && !judging.options.peers.empty() && judging.sizes.may_use_cudnn() &&
      !std::exchange(judging.lessons.needs_all_queues, true)) {
    throw Retry{};
  }
  const int64_t call_bytes = std::max<int64_t>(1, judging.sizes.input_bytes + judging.sizes.output_bytes);
  if (judging.on_gpu()) judging.slots = slots_for(call_bytes, judging.options.timing_s);
  judging.needed_bytes = memory_needed(judging.sizes, judging.slots);
  if (judging.needed_bytes <= most_shared_bytes) return;
  judging.lessons.of_task.needs_own_reference = true;  // or its second candidate would start with a shared one in vain
  if (const auto& shared = judging.workers->reference.shared()) {
    shared->is_open = false;
    throw SharingFailed{};
  }
}

void check_size(Judging& judging) {
  const TaskSizes& sizes = judging.sizes;
  const int64_t largest = std::max({sizes.input_bytes, sizes.state_bytes, sizes.complete ? sizes.peak_bytes : 0});
  if (!judging.is_interpreted() || largest <= max_interpreted_bytes) return;
  throw Ruling{Status::unsupported,
               fmt::format("there is no {}, and the task is too large to interpret ({} "
                           "MiB of tensors; the limit is {}): shrink it with --set",
                           judging.backend.traits.device, largest / mebibyte, max_interpreted_bytes / mebibyte)};
}

/// All that can be done with the candidate before the task has its memory.
void load_and_compile(Judging& judging) {
  if (!judging.has_code) {
    judging.verdict.diagnosis = {
        {"no_code", "Outside its thinking, the reply holds no program.",
         fmt::format("Answer with one fenced block of Python that defines {}.", candidate_class(judging.task))}};
    throw Ruling{Status::compile_error, "the reply has no code"};
  }
  judging.backend.inspect_candidate(judging);
  judging.announce("loading");
  side_by_side(
      judging, [&] { load_candidate(judging); }, [&] { prepare_reference(judging); });
  judging.lap("loading");
  judging.backend.check_launches(judging);
  if (!judging.on_gpu()) return;
  judging.announce("compiling");
  side_by_side(
      judging,
      [&] {
        Worker& worker = judging.workers->candidate;
        // In a crowd, giving up the GPU to compile would mean waiting for all the others' timing.
        const int enough_kernels = judging.is_in_crowd() ? 1 : many_kernels;
        if (judging.needed_bytes > 2 * gibibyte || judging.kernel_count >= enough_kernels)
          ask(worker, protocol::Rehearse{.on_all_cores = !judging.reuses_workers()},
              judging.options.timeout_s - worker.busy_s());
      },
      [&] {
        if (!judging.options.peers.empty()) judging.ask_reference(protocol::CompilePeers{});
      });
  judging.lap("compiling");
}

/// Gives what the candidate's worker needs to map the same memory.
protocol::Attach open_task(Judging& judging) {
  check_size(judging);
  const int64_t needed = judging.lessons.needs_whole_gpu ? judging.machine.memory_bytes : judging.needed_bytes;
  if (judging.on_gpu()) {
    if (needed > judging.machine.memory_bytes / 4) judging.supply.free_memory();
    judging.reservation.emplace(judging.server.gpu(), needed, judging.options.stop);
  }
  judging.workers->candidate.freeze();
  judging.backend.compile_on_device(judging);
  judging.take_gpu(GpuUse::shared);

  // The cap only stops a runaway: cuDNN quietly picks slower algorithms when it is short of workspace.
  const protocol::OpenExchange opening{judging.slots, judging.sizes.complete, needed + 4 * gibibyte,
                                       needed > 8 * gibibyte};
  const protocol::Opened opened = judging.ask_reference(opening);
  note_operators(judging, opened.operators);
  judging.is_random = opened.random;
  judging.is_stateful = opened.stateful;
  judging.uses_choices = opened.uses_choices;
  judging.has_jumps = opened.has_jumps;
  judging.has_overwrites = opened.has_overwrites;
  judging.has_branches = opened.has_branches;
  judging.changes_inputs = opened.layout.changes_inputs;
  judging.updated_state = opened.layout.updated_state;
  judging.is_coarse = judging.options.rules != Rules::strict || opened.is_half_precision;
  judging.lap("first run");
  screen_task(judging);
  return {opened.layout, opening.most_bytes, opening.free_memory};
}

/// A candidate that fails early is not to blame for anything on a task that is bad, or that this machine cannot run.
void screen_without_candidate(Judging& judging, const Ruling& early) {
  if (judging.lessons.of_task.screening.value_or(Screening{}).is_valid || !judging.workers->reference.alive()) return;
  Verdict& verdict = judging.verdict;
  std::vector<Diagnosis> diagnosis = std::exchange(verdict.diagnosis, {});
  std::string log = std::exchange(verdict.log, {});
  try {
    judging.backend.describe_task(judging);
    prepare_reference(judging);
    open_task(judging);
  } catch (const Ruling& ruling) {
    // Lowering, an NPU's limits and the compiler's own files are checked at sizes that cannot be run.
    const bool needs_no_run = judging.backend.traits.checks_without_running || judging.options.allow_library;
    if (ruling.status == Status::bad_task) throw;
    if (!needs_no_run && early.status != Status::unsupported) {
      judging.note(fmt::format("the candidate fails too: {}", early.message));
      throw;
    }
  }
  verdict.diagnosis = std::move(diagnosis);
  verdict.log = std::move(log);
}

}  // namespace

void set_up(Judging& judging) {
  try {
    load_and_compile(judging);
  } catch (const Ruling& ruling) {
    if (ruling.status != Status::bad_task) screen_without_candidate(judging, ruling);
    throw;
  }
  const protocol::Attach attach = open_task(judging);
  judging.ask_reference(protocol::Begin{judging.next_seed()}, &judging.workers->candidate);
  judging.ask_candidate(attach);
  judging.lap("first run");
}

}  // namespace kw
