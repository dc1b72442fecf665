#include "judge/judging.h"

#include <fmt/core.h>

#include <algorithm>
#include <future>

#include "hardware/chip.h"
#include "judge/clock.h"
#include "judge/diagnosis.h"
#include "judge/npu_judging.h"
#include "judge/tool_output.h"

namespace kw {
namespace {

using nlohmann::json;
using Kind = WorkerFailure::Kind;

constexpr int64_t mebibyte = int64_t{1} << 20;
constexpr int64_t gibibyte = int64_t{1} << 30;
constexpr int64_t max_interpreted_bytes = 64 * mebibyte;
constexpr int64_t round_bytes = 2 * gibibyte;
constexpr int max_slots = 17;
constexpr int many_kernels = 4;
constexpr double gpu_patience_s = 60;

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

TaskSizes sizes_from(const json& found) {
  const auto bytes = [&](const char* key) { return std::clamp<int64_t>(found.at(key), 0, int64_t{1} << 50); };
  TaskSizes sizes{bytes("input_bytes"), bytes("state_bytes"), bytes("output_bytes"),
                  bytes("peak_bytes"),  found.at("complete"), found.at("keeps_batch")};
  if (!sizes.complete) {
    sizes.output_bytes = 12 * sizes.input_bytes;
    sizes.peak_bytes = 4 * sizes.input_bytes;
  }
  for (const std::string name : found.at("operators")) {
    sizes.has_convolution |= mentions(name, {"convolution"});
    sizes.has_matmul |= name.ends_with("mm") || mentions(name, {"attention", "rnn"});
    sizes.is_recurrent |= mentions(name, {"rnn", "lstm", "gru"});
  }
  return sizes;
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
  judging.has_many_kernels = loaded.value("kernels", 0) >= many_kernels;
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

}  // namespace

void from_json(const json& found, ErrorSize& size) { size = {found.at("mean"), found.at("worst")}; }

json Judging::ask_reference(std::string_view handler, const json& arguments) {
  Worker& worker = workers->reference;
  try {
    // The task is not to blame for a short limit that was meant for the candidate.
    return worker.call(handler, arguments, std::max(options.timeout_s, 10.0), held_lease());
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

void Judging::blame_task(const WorkerFailure& failure) {
  retry_if_memory_may_help(*this, failure);
  if (is_out_of_memory(failure)) throw Ruling{Status::unsupported, "the task does not fit in this machine's memory"};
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
  verdict.diagnosis = diagnose_log(verdict.log + failure.detail, failure.line);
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
  judging.announce("loading");
  const TaskSizes& sizes = judging.sizes;
  side_by_side(
      judging, [&] { load_candidate(judging); },
      [&] {
        judging.sizes = sizes_from(judging.ask_reference("prepare", {{"task", judging.task}}));
      });
  judging.lap("loading");
  check_npu_limits(judging);
  const int64_t largest = std::max({sizes.input_bytes, sizes.state_bytes, sizes.complete ? sizes.peak_bytes : 0});
  if (!judging.on_gpu() && !runs_on_npu(judging) && largest > max_interpreted_bytes) {
    throw Ruling{Status::unsupported, fmt::format("there is no {}, and the task is too large to interpret ({} "
                                                  "MiB of tensors; the limit is {}): shrink it with --set",
                                                  npu_of(judging) != nullptr ? "NPU" : "GPU", largest / mebibyte,
                                                  max_interpreted_bytes / mebibyte)};
  }

  const int64_t call_bytes = std::max<int64_t>(1, sizes.input_bytes + sizes.output_bytes);
  if (judging.on_gpu()) judging.slots = static_cast<int>(std::clamp<int64_t>(round_bytes / call_bytes, 1, max_slots));
  int64_t needed = memory_needed(sizes, judging.slots);
  const bool is_large = needed > 2 * gibibyte;
  if (judging.on_gpu()) {
    judging.announce("compiling");
    side_by_side(
        judging,
        [&] {
          Worker& worker = judging.workers->candidate;
          if (is_large || judging.has_many_kernels)
            worker.call("rehearse", {}, judging.options.timeout_s - worker.busy_s());
        },
        [&] {
          if (!judging.options.peers.empty()) judging.ask_reference("compile_peers");
        });
    judging.lap("compiling");
    if (judging.lessons.needs_whole_gpu) needed = judging.machine.memory_bytes;
    judging.reservation.emplace(judging.server.gpu(), needed);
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
  const int64_t most_bytes = needed + 4 * gibibyte;
  const json opened = judging.ask_reference("open_exchange", {{"slots", judging.slots},
                                                              {"fixed_shapes", sizes.complete},
                                                              {"most_bytes", most_bytes},
                                                              {"free_memory", needed > 8 * gibibyte},
                                                              {"secret", judging.next_seed()}});
  judging.is_random = opened.at("random");
  judging.changes_inputs = opened.at("changes_inputs");
  judging.updated_buffers = opened.at("layout").at("updated");
  judging.workers->reference.pass_descriptor_to(judging.workers->candidate);
  judging.ask_candidate(
      "attach", {{"layout", opened["layout"]}, {"most_bytes", most_bytes}, {"free_memory", needed > 8 * gibibyte}});
  judging.lap("first run");
}

}  // namespace kw
