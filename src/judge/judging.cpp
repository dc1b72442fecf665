#include "judge/judging.h"

#include <fmt/core.h>

#include <algorithm>
#include <future>
#include <thread>

#include "hardware/chip.h"
#include "judge/clock.h"
#include "judge/diagnosis.h"
#include "judge/npu_judging.h"
#include "judge/pallas.h"
#include "judge/tool_output.h"
#include "judge/worker_supply.h"

namespace kw {
namespace {

using nlohmann::json;
using Kind = WorkerFailure::Kind;

constexpr int64_t mebibyte = int64_t{1} << 20;
constexpr int64_t gibibyte = int64_t{1} << 30;
constexpr int64_t max_interpreted_bytes = 64 * mebibyte;
constexpr int64_t round_bytes = 2 * gibibyte;
constexpr int64_t most_shared_bytes = gibibyte;
constexpr int max_slots = 17;
constexpr double landmarks_timeout_s = 10;
constexpr int many_kernels = 4;
constexpr double gpu_patience_s = 60;
constexpr int most_waits_for_memory = 4;

bool mentions(const std::string& text, std::initializer_list<std::string_view> phrases) {
  return std::any_of(phrases.begin(), phrases.end(),
                     [&](auto phrase) { return text.find(phrase) != std::string::npos; });
}

bool is_out_of_memory(const WorkerFailure& failure) {
  return failure.type == "OutOfMemoryError" || mentions(failure.what(), {"out of memory", "_STATUS_ALLOC_FAILED"});
}

void retry_if_memory_may_help(Judging& judging, const WorkerFailure& failure) {
  if (!judging.on_gpu() || !is_out_of_memory(failure) || judging.lessons.needs_whole_gpu) return;
  judging.lessons.needs_whole_gpu = true;
  throw Retry{};
}

/// With the whole GPU to itself as far as Kernelwright goes, a candidate can still be left short by another program.
void wait_if_memory_is_taken(Judging& judging) {
  judging.workers->candidate.end();
  const int64_t free_bytes = judging.ask_reference("free_bytes");
  if (free_bytes >= std::min(2 * judging.needed_bytes + 4 * gibibyte, judging.machine.memory_bytes / 4 * 3)) return;
  if (judging.lessons.waits_for_memory == most_waits_for_memory) {
    throw Ruling{Status::unsupported,
                 fmt::format("other programs leave only {} MiB of the GPU's memory", free_bytes / mebibyte)};
  }
  judging.lease.reset();
  std::this_thread::sleep_for(std::chrono::seconds(1 << judging.lessons.waits_for_memory++) / 2.0);
  throw Retry{};
}

TaskSizes sizes_from(const json& found) {
  const auto bytes = [&](const char* key) { return std::clamp<int64_t>(found.at(key), 0, int64_t{1} << 50); };
  TaskSizes sizes{bytes("input_bytes"), bytes("state_bytes"), bytes("output_bytes"),
                  bytes("peak_bytes"),  found.at("complete"), found.at("keeps_batch")};
  if (!sizes.complete) {
    sizes.output_bytes = 12 * sizes.input_bytes;
    sizes.peak_bytes = 4 * sizes.input_bytes;
  }
  return sizes;
}

/// The run on fake tensors may have ended early, so the real one adds its own.
void note_operators(Judging& judging, const json& names) {
  TaskSizes& sizes = judging.sizes;
  for (const std::string name : names) {
    judging.operators.insert(name);
    sizes.has_convolution |= mentions(name, {"convolution"});
    sizes.has_matmul |= name.ends_with("mm") || mentions(name, {"attention", "rnn"});
    sizes.is_recurrent |= mentions(name, {"rnn", "lstm", "gru"});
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

void load_candidate(Judging& judging) {
  Worker& worker = judging.workers->candidate;
  const JudgeOptions& options = judging.options;
  if (npu_of(judging) != nullptr) {
    prepare_for_npu(judging);
  } else if (!judging.on_gpu()) {
    const Chip& chip = chip_named(options.chip.empty() ? "h100" : options.chip);
    const bool compiles = options.profile || !options.chip.empty();
    worker.call("simulate",
                {{"capability", chip.capability},
                 {"cores", chip.cores},
                 {"shared_bytes", compiles ? json(chip.shared_bytes_per_block) : json()},
                 {"launch_budget_s", options.timeout_s / 6}},
                60);
  }
  const json request = {{"task", judging.task}, {"text", judging.code}, {"name", judging.candidate.name}};
  const json loaded = worker.call("load", request, options.timeout_s);
  judging.autotunes = loaded.at("autotunes");
  judging.kernel_count = loaded.value("kernels", 0);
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
  const json found = judging.ask_reference("prepare", {{"task", judging.task}});
  judging.sizes = sizes_from(found);
  note_operators(judging, found.at("operators"));
  const int64_t call_bytes = std::max<int64_t>(1, judging.sizes.input_bytes + judging.sizes.output_bytes);
  if (judging.on_gpu()) judging.slots = static_cast<int>(std::clamp<int64_t>(round_bytes / call_bytes, 1, max_slots));
  judging.needed_bytes = memory_needed(judging.sizes, judging.slots);
  if (const auto& shared = judging.workers->reference.shared(); shared && judging.needed_bytes > most_shared_bytes) {
    shared->is_open = false;
    throw SharingFailed{};
  }
}

void check_size(Judging& judging) {
  const TaskSizes& sizes = judging.sizes;
  const int64_t largest = std::max({sizes.input_bytes, sizes.state_bytes, sizes.complete ? sizes.peak_bytes : 0});
  if (judging.on_gpu() || runs_on_npu(judging) || largest <= max_interpreted_bytes) return;
  throw Ruling{Status::unsupported, fmt::format("there is no {}, and the task is too large to interpret ({} "
                                                "MiB of tensors; the limit is {}): shrink it with --set",
                                                npu_of(judging) != nullptr ? "NPU" : "GPU", largest / mebibyte,
                                                max_interpreted_bytes / mebibyte)};
}

/// All that can be done with the candidate before the task has its memory.
void load_and_compile(Judging& judging) {
  if (!judging.has_code) {
    judging.verdict.diagnosis = {
        {"no_code", "Outside its thinking, the reply holds no program.",
         fmt::format("Answer with one fenced block of Python that defines {}.", candidate_class(judging.task))}};
    throw Ruling{Status::compile_error, "the reply has no code"};
  }
  if (judging.verdict.jax) check_pallas_candidate(judging);
  judging.announce("loading");
  side_by_side(
      judging, [&] { load_candidate(judging); }, [&] { prepare_reference(judging); });
  judging.lap("loading");
  check_npu_limits(judging);
  if (!judging.on_gpu()) return;
  judging.announce("compiling");
  side_by_side(
      judging,
      [&] {
        Worker& worker = judging.workers->candidate;
        // In a group, giving up the GPU to compile would mean waiting for all the others' timing.
        const int enough_kernels = judging.is_in_gpu_group() ? 1 : many_kernels;
        if (judging.needed_bytes > 2 * gibibyte || judging.kernel_count >= enough_kernels)
          worker.call("rehearse", {}, judging.options.timeout_s - worker.busy_s());
      },
      [&] {
        if (!judging.options.peers.empty()) judging.ask_reference("compile_peers");
      });
  judging.lap("compiling");
}

/// Gives what the candidate's worker needs to map the same memory.
json open_task(Judging& judging) {
  check_size(judging);
  const int64_t needed = judging.lessons.needs_whole_gpu ? judging.machine.memory_bytes : judging.needed_bytes;
  if (judging.on_gpu()) {
    if (needed > judging.machine.memory_bytes / 4) judging.supply.free_memory();
    judging.reservation.emplace(judging.server.gpu(), needed, judging.options.stop);
  }
  judging.workers->candidate.freeze();
  if (judging.on_gpu() && judging.verdict.jax) {
    // XLA tunes the reference's products beside the device, for longer than anyone may otherwise keep it.
    judging.lease.emplace(judging.server.gpu(), GpuUse::shared);
    judging.lap("waiting");
    judging.ask_reference("compile_on_device");
    judging.lap("compiling");
  }
  judging.take_gpu(GpuUse::shared);

  // The cap only stops a runaway: cuDNN quietly picks slower algorithms when it is short of workspace.
  json request = {{"most_bytes", needed + 4 * gibibyte}, {"free_memory", needed > 8 * gibibyte}};
  json opening = request;
  opening.update({{"slots", judging.slots}, {"fixed_shapes", judging.sizes.complete}});
  const json opened = judging.ask_reference("open_exchange", opening);
  const json& layout = request["layout"] = opened.at("layout");
  note_operators(judging, opened.at("operators"));
  judging.is_random = opened.at("random");
  judging.is_stateful = opened.at("stateful");
  judging.uses_choices = opened.at("uses_choices");
  judging.has_branches = opened.at("has_branches");
  judging.changes_inputs = !layout.at("changed").empty();
  judging.updated_state = layout.at("updated");
  judging.is_coarse = judging.options.rules != Rules::strict || opened.at("is_half_precision");
  judging.lap("first run");
  screen_task(judging);
  return request;
}

/// A candidate that fails early is not to blame for anything on a task that is bad, or that this machine cannot run.
void screen_without_candidate(Judging& judging, const Ruling& early) {
  if (judging.lessons.of_task.screening.value_or(Screening{}).is_valid || !judging.workers->reference.alive()) return;
  Verdict& verdict = judging.verdict;
  std::vector<Diagnosis> diagnosis = std::exchange(verdict.diagnosis, {});
  std::string log = std::exchange(verdict.log, {});
  try {
    if (verdict.jax) judging.ask_reference("describe", {{"task", judging.task}});
    prepare_reference(judging);
    open_task(judging);
  } catch (const Ruling& ruling) {
    // Lowering, an NPU's limits and the compiler's own files are checked at sizes that cannot be run.
    const bool needs_no_run = verdict.jax || npu_of(judging) != nullptr || judging.options.allow_library;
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

void from_json(const json& found, ErrorSize& size) { size = {found.at("mean"), found.at("worst")}; }

json Judging::ask_reference(std::string_view handler, const json& arguments, Worker* receiver) {
  try {
    return workers->reference.call(handler, arguments, reference_timeout_s(), held_lease(), receiver);
  } catch (const WorkerFailure& failure) {
    blame_task(failure);
  }
}

json Judging::ask_candidate(std::string_view handler, const json& arguments) {
  Worker& worker = workers->candidate;
  const bool is_slow_to_interpret =
      !on_gpu() && !runs_on_npu(*this) && verdict.kernelbench && worker.busy_s() > options.timeout_s / 2;
  try {
    worker.thaw();
    json reply = worker.call(handler, arguments, options.timeout_s - worker.busy_s(), held_lease());
    worker.freeze();
    return reply;
  } catch (const WorkerFailure& failure) {
    if (failure.kind == Kind::timeout && is_slow_to_interpret) {
      throw Ruling{Status::unsupported,
                   "interpreting all the trials takes longer than --timeout: shrink the task with --set"};
    }
    blame_candidate(failure, false);
  }
}

Landmarks Judging::landmarks() {
  try {
    Worker& worker = workers->candidate;
    worker.thaw();
    const json found = worker.call("find_landmarks", {}, landmarks_timeout_s, held_lease());
    worker.freeze();
    return found;
  } catch (const std::exception&) {  // whatever goes wrong now, the verdict stands
    return {};
  }
}

std::vector<std::string> Judging::kept_state() const {
  std::vector<std::string> names;
  for (const auto& [name, line] : baked_state) {
    if (options.rules != Rules::strict) names.push_back(name);
  }
  return names;
}

bool Judging::is_usual(size_t output, const ErrorSize& difference) const {
  const auto is_within = [&](const ErrorSize& most) {
    return difference.mean <= most.mean && difference.worst <= most.worst;
  };
  return is_within(usual.at(output).asked) && (!may_pass_strict || is_within(usual[output].strict));
}

void Judging::blame_task(const WorkerFailure& failure) {
  retry_if_memory_may_help(*this, failure);
  if (is_out_of_memory(failure)) throw Ruling{Status::unsupported, "the task does not fit in this machine's memory"};
  verdict.diagnosis.clear();
  if (failure.type == "TaskError" && failure.cause == "ModuleNotFoundError") {
    verdict.diagnosis = {{"missing_package", "The task imports a package that workers cannot find.",
                          "Install it, or name its folder with --allow-read.", failure.what()}};
  }
  if (failure.type == "TaskError") throw Ruling{Status::bad_task, failure.what()};
  verdict.log = failure.detail;
  if (failure.kind == Kind::raised && !mentions(failure.what(), {"CUDA error"})) {
    throw Ruling{Status::unsupported, fmt::format("the judge cannot handle this task: {}", failure.what())};
  }
  throw Ruling{Status::bad_task, fmt::format("{}: the reference failed: {}", task.source.name, failure.what())};
}

void Judging::blame_candidate(const WorkerFailure& failure, bool loading) {
  retry_if_memory_may_help(*this, failure);
  const std::string message = failure.what();
  verdict.log = workers->candidate.log();
  if (on_gpu() && is_out_of_memory(failure)) wait_if_memory_is_taken(*this);
  if (failure.kind == Kind::timeout) {
    const bool hogged = message.starts_with("kept");
    throw Ruling{
        Status::timeout,
        "the candidate " + (hogged ? message : fmt::format("did not finish within {:g} s", options.timeout_s))};
  }
  if (failure.kind == Kind::crash) throw Ruling{Status::crash, message};
  if (!on_gpu() && (failure.type == "Unsupported" ||
                    mentions(message, {"no NVIDIA driver", "re-initialize CUDA", "libcuda.so", "No CUDA GPUs",
                                       "CUDA driver", "cudaErrorInsufficientDriver"}))) {
    throw Ruling{Status::unsupported, message};
  }
  if (failure.type == "OutputError") throw Ruling{Status::wrong, message.substr(message.find(": ") + 2)};
  const std::optional<int> own_line = failure.file == candidate.name ? failure.line : std::nullopt;
  verdict.diagnosis = diagnose_log(verdict.log + failure.detail, own_line);
  if (failure.type == "MissingClass") {
    verdict.diagnosis = {{"no_class", "The code does not define the model.",
                          fmt::format("Define {} at its top level.", candidate_class(task))}};
  } else if (verdict.diagnosis.empty() && own_line) {
    verdict.diagnosis = {{"exception", fmt::format("This line raises {:.100}.", failure.type), "", message, own_line}};
  }
  for (Diagnosis& found : verdict.diagnosis) {
    if (const auto line = line_quoted_after(found.evidence, verdict.log + failure.detail, code)) found.line = line;
  }
  const bool in_compiler =
      mentions(verdict.log + failure.detail,
               {"triton.compiler.errors.", "OutOfResources", "PTXASError", "Shared memory size limit",
                "Error building extension", "Kernel compilation failed"});
  throw Ruling{loading || in_compiler ? Status::compile_error : Status::runtime_error, message};
}

void Judging::take_gpu(GpuUse use) {
  lease.reset();
  if (on_gpu() || runs_on_npu(*this)) lease.emplace(server.gpu(), use, gpu_patience_s);
  lap("waiting");
}

void Judging::lap(const std::string& name) {
  const double now = steady_seconds();
  verdict.seconds[name] += now - std::exchange(lap_start, now);
}

void Judging::announce(std::string_view stage) const {
  if (options.progress) options.progress(stage);
}

void Judging::note(const std::string& text) {
  if (std::find(verdict.notes.begin(), verdict.notes.end(), text) == verdict.notes.end()) verdict.notes.push_back(text);
}

void set_up(Judging& judging) {
  if (npu_of(judging) != nullptr && judging.on_gpu())
    throw Ruling{Status::unsupported, "these workers hold a GPU: to judge for an NPU, start with --target ascend"};
  try {
    load_and_compile(judging);
  } catch (const Ruling& ruling) {
    if (ruling.status != Status::bad_task) screen_without_candidate(judging, ruling);
    throw;
  }
  const json request = open_task(judging);
  judging.ask_reference("begin", {{"secret", judging.next_seed()}}, &judging.workers->candidate);
  judging.ask_candidate("attach", request);
  judging.lap("first run");
}

}  // namespace kw
