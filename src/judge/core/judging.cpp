#include "judge/core/judging.h"

#include <fmt/core.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "judge/core/backend.h"
#include "judge/diagnose/diagnosis.h"
#include "judge/diagnose/tool_output.h"
#include "judge/process/clock.h"

namespace kw {
namespace {

using nlohmann::json;
using Kind = WorkerFailure::Kind;
using Cause = WorkerFailure::Cause;

constexpr int64_t mebibyte = int64_t{1} << 20;
constexpr int64_t gibibyte = int64_t{1} << 30;
constexpr double landmarks_timeout_s = 10;
constexpr double gpu_patience_s = 60;
constexpr int most_waits_for_memory = 4;

/// Whether an interpreted candidate that ran out of time was slow, and did not hang. Compiling it is its own time.
bool was_only_slow(const Judging& judging, bool loading) {
  if (judging.workers->candidate.progressed_within(judging.options.launch_budget_s())) return true;
  return !loading && (!judging.may_hang || judging.answered_trials_s > judging.options.timeout_s / 2);
}

void retry_if_memory_may_help(Judging& judging, const WorkerFailure& failure) {
  if (!judging.on_gpu() || !failure.lacks_memory || judging.lessons.needs_whole_gpu) return;
  judging.lessons.needs_whole_gpu = true;
  throw Retry{};
}

/// With the whole GPU to itself as far as Kernelwright goes, a candidate can still be left short by another program.
void wait_if_memory_is_taken(Judging& judging) {
  judging.workers->candidate.end();
  const int64_t free_bytes = judging.ask_reference(protocol::CountFreeBytes{});
  if (free_bytes >= std::min(2 * judging.needed_bytes + 4 * gibibyte, judging.machine.memory_bytes / 4 * 3)) return;
  if (judging.lessons.waits_for_memory == most_waits_for_memory) {
    throw Ruling{Status::unsupported,
                 fmt::format("other programs leave only {} MiB of the GPU's memory", free_bytes / mebibyte)};
  }
  judging.lease.reset();
  std::this_thread::sleep_for(std::chrono::seconds(1 << judging.lessons.waits_for_memory++) / 2.0);
  throw Retry{};
}

}  // namespace

json Judging::call_reference(std::string_view handler, const json& arguments, Worker* receiver) {
  try {
    return workers->reference.call(handler, arguments, reference_timeout_s(), held_lease(), receiver);
  } catch (const WorkerFailure& failure) {
    blame_task(failure);
  }
}

json Judging::risk_reference(const std::string& name, std::string_view handler, const json& arguments) {
  if (lessons.of_task.fatal_requests.contains(name)) return nullptr;
  ReferenceWorker& worker = workers->reference;
  try {
    return worker.call(handler, arguments, reference_timeout_s(), held_lease());
  } catch (const WorkerFailure& failure) {
    if (failure.cause == Cause::out_of_memory) blame_task(failure);
    if (worker.alive() && !failure.follows_cuda_error) {
      note(fmt::format("{}: {}", name, failure.what()));
      return nullptr;
    }
    lessons.of_task.fatal_requests.insert(name);
    throw Retry{};
  }
}

json Judging::call_candidate(std::string_view handler, const json& arguments) {
  Worker& worker = workers->candidate;
  answered_trials_s = verdict.kernelbench ? worker.busy_s() : 0;
  try {
    worker.thaw();
    json reply = worker.call(handler, arguments, options.timeout_s - worker.busy_s(), held_lease());
    worker.freeze();
    return reply;
  } catch (const WorkerFailure& failure) {
    blame_candidate(failure, false);
  }
}

Landmarks Judging::landmarks() {
  try {
    Worker& worker = workers->candidate;
    worker.thaw();
    Landmarks found = ask(worker, protocol::FindLandmarks{}, landmarks_timeout_s, held_lease());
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
  if (failure.lacks_memory) throw Ruling{Status::unsupported, "the task does not fit in this machine's memory"};
  verdict.diagnosis.clear();
  if (failure.is_task_error && failure.cause == Cause::missing_module) {
    verdict.diagnosis = {{"missing_package", "The task imports a package that workers cannot find.",
                          "Install it, or name its folder with --allow-read.", failure.what()}};
  }
  if (failure.is_task_error) throw Ruling{Status::bad_task, failure.what()};
  verdict.log = failure.detail;
  if (failure.kind == Kind::raised && !failure.is_cuda_error) {
    throw Ruling{Status::unsupported, fmt::format("the judge cannot handle this task: {}", failure.what())};
  }
  throw Ruling{Status::bad_task, fmt::format("{}: the reference failed: {}", task.source.name, failure.what())};
}

void Judging::blame_candidate(const WorkerFailure& failure, bool loading) {
  retry_if_memory_may_help(*this, failure);
  const std::string message = failure.what();
  verdict.log = workers->candidate.log();
  if (on_gpu() && failure.lacks_memory) wait_if_memory_is_taken(*this);
  if (failure.kind == Kind::timeout) {
    if (is_interpreted() && was_only_slow(*this, loading)) {
      throw Ruling{Status::unsupported,
                   "interpreting all the trials takes longer than --timeout: shrink the task with --set"};
    }
    throw Ruling{Status::timeout,
                 "the candidate " +
                     (failure.kept_gpu ? message : fmt::format("did not finish within {:g} s", options.timeout_s))};
  }
  if (failure.kind == Kind::crash) throw Ruling{Status::crash, message};
  if (!on_gpu() && (failure.cause == Cause::unsupported || failure.lacks_gpu))
    throw Ruling{Status::unsupported, message};
  if (failure.cause == Cause::bad_output) throw Ruling{Status::wrong, failure.text};
  const std::optional<int> own_line = failure.file == candidate.name ? failure.line : std::nullopt;
  verdict.diagnosis = diagnose_log(verdict.log + failure.detail, own_line);
  if (failure.cause == Cause::missing_class) {
    verdict.diagnosis = {{"no_class", "The code does not define the model.",
                          fmt::format("Define {} at its top level.", candidate_class(task))}};
  } else if (verdict.diagnosis.empty() && own_line) {
    verdict.diagnosis = {{"exception", fmt::format("This line raises {:.100}.", failure.type), "", message, own_line}};
  }
  for (Diagnosis& found : verdict.diagnosis) {
    if (const auto line = line_quoted_after(found.evidence, verdict.log + failure.detail, code)) found.line = line;
  }
  const bool in_compiler = is_compile_failure(verdict.log + failure.detail);
  throw Ruling{loading || in_compiler ? Status::compile_error : Status::runtime_error, message};
}

bool Judging::is_interpreted() const { return !on_gpu() && !backend.traits.has_other_device; }

void Judging::take_gpu(GpuUse use) {
  lease.reset();
  if (!is_interpreted()) lease.emplace(server.gpu(), use, gpu_patience_s);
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

}  // namespace kw
