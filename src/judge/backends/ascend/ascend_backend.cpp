#include "judge/backends/ascend/ascend_backend.h"

#include <fmt/core.h>

#include <algorithm>

#include "judge/backends/ascend/npu_limits.h"
#include "judge/backends/ascend/npu_timing.h"
#include "judge/diagnose/msprof.h"
#include "judge/protocol/ascend.h"

namespace kw {
namespace {

using Compiled = std::optional<protocol::NpuCompilation>;

constexpr size_t max_launches = 200;
constexpr size_t max_advice = 8;

TracedLaunch launch_from(const protocol::NpuLaunch& found) {
  TracedLaunch launch{.kernel = {.name = found.name, .own = true, .line = found.line, .settings = found.settings},
                      .pointers = found.pointers,
                      .programs = found.programs,
                      .multibuffer = found.multibuffer,
                      .is_tuned = found.is_tuned};
  for (const std::string& type : found.types) launch.values.push_back(traced_type(type));
  for (const auto& [name, operands, results] : found.operations) {
    for (const std::vector<size_t>* values : {&operands, &results}) {
      if (std::any_of(values->begin(), values->end(), [&](size_t value) { return value >= launch.values.size(); }))
        throw Ruling{Status::crash, "a worker's trace of a kernel makes no sense"};
    }
    launch.operations.push_back({name, operands, results});
  }
  return launch;
}

/// What the makers' compiler says of each launch; nothing for all if it is not installed.
std::vector<Compiled> compiled_by_makers(Judging& judging, const Chip& chip,
                                         const std::vector<protocol::NpuLaunch>& launches) {
  if (!judging.machine.has_ascend_compiler) return std::vector<Compiled>(launches.size());
  protocol::CompileForNpu request{std::string(chip.npu.value_or(NpuLimits{}).soc)};
  for (const protocol::NpuLaunch& launch : launches) request.kernels.push_back({launch.standalone, launch.multibuffer});
  try {
    std::vector<Compiled> compiled = ask(start_ascend_tools(judging), request, judging.options.timeout_s);
    if (compiled.size() != launches.size()) throw MalformedReply("it does not answer for each kernel");
    return compiled;
  } catch (const WorkerFailure& failure) {
    throw Ruling{failure.kind == WorkerFailure::Kind::timeout ? Status::timeout : Status::compile_error,
                 fmt::format("Triton-Ascend's compiler did not finish: {}", failure.what())};
  }
}

std::vector<Diagnosis> faults_of(const TracedLaunch& launch, const Chip& chip, const Compiled& compiled) {
  std::vector<Diagnosis> faults = npu_refusals(launch, chip);
  if (!compiled) {
    const std::vector<Diagnosis> overflows = npu_overflows(launch, chip);
    faults.insert(faults.end(), overflows.begin(), overflows.end());
  } else if (!compiled->is_planned) {
    const std::string& log = compiled->log;
    const std::vector<Diagnosis> known = diagnose_ascend_log(log);
    Diagnosis& fault = faults.emplace_back(
        known.empty() ? Diagnosis{"ascend_compile_error", "Triton-Ascend does not compile the kernel.",
                                  "Mend the first error in its log.", log.substr(0, 400)}
                      : known[0]);
    if (const std::optional<double> excess = overflow_excess(log)) fault.fix = smaller_tiles(launch, chip, *excess);
    fault.line = launch.kernel.line;
    fault.kernel = launch.kernel.name;
  }
  return faults;
}

void add_advice(Verdict& verdict, const std::vector<Diagnosis>& advice) {
  for (const Diagnosis& found : advice) {
    const auto is_same = [&](const Diagnosis& it) { return it.kind == found.kind && it.kernel == found.kernel; };
    if (verdict.diagnosis.size() < max_advice &&
        std::none_of(verdict.diagnosis.begin(), verdict.diagnosis.end(), is_same))
      verdict.diagnosis.push_back(found);
  }
}

}  // namespace

AscendBackend::AscendBackend(const Chip& chip, bool has_npu)
    : TorchBackend({.device = "NPU",
                    .has_other_device = has_npu,
                    .checks_without_running = true,
                    .tries_configurations = false,
                    .untimed_calls = has_npu ? npu_timed_calls : 1}),
      chip_(chip) {}

std::string AscendBackend::obstacle(const Machine& machine) const {
  return machine.gpu.empty() ? "" : "these workers hold a GPU: to judge for an NPU, start with --target ascend";
}

WorkerPair AscendBackend::start_workers(Judging& judging, const std::string& /*key*/) const {
  return TorchBackend::start_workers(judging, "");
}

void AscendBackend::ready_candidate(Judging& judging) const {
  Worker& worker = judging.workers->candidate;
  const double timeout_s = judging.options.timeout_s;
  if (traits.has_other_device) {
    judging.verdict.device = judging.machine.npu;
    worker = judging.server.spawn({.module = "kernelwright.worker.npu_candidate"});
    ask(worker, protocol::StartOnNpu{}, timeout_s);
    return;
  }
  const NpuLimits limits = chip_.npu.value_or(NpuLimits{});
  ask(worker,
      protocol::SimulateNpu{std::string(limits.soc), limits.cube_cores, chip_.cores, judging.options.launch_budget_s()},
      60);
  const auto trace = [&](const Task& task) {
    return ask(worker, protocol::TraceForNpu{task, judging.code, judging.candidate.name}, timeout_s);
  };
  if (const std::optional<std::string> why = trace(judging.task)) {
    judging.note(
        fmt::format("only launches that were interpreted are held against the {}'s limits, since a call on fake "
                    "tensors ends early: {:.200}",
                    chip_.name, *why));
  }
  if (judging.task.overrides.empty()) return;
  Task whole = judging.task;
  whole.overrides.clear();
  const std::optional<std::string> why = trace(whole);
  judging.note(why ? fmt::format("the limits were not checked at the task's own sizes: {:.200}", *why)
                   : "the limits were checked at the task's own sizes too, without --set");
}

void AscendBackend::check_launches(Judging& judging) const {
  if (traits.has_other_device) return;
  const std::vector<protocol::NpuLaunch> found = judging.ask_candidate(protocol::ListNpuLaunches{});
  if (found.empty()) return;
  if (found.size() > max_launches)
    throw Ruling{Status::unsupported, fmt::format("more than {} different launches cannot be checked", max_launches)};
  const std::vector<Compiled> compiled = compiled_by_makers(judging, chip_, found);
  std::vector<std::pair<TracedLaunch, std::vector<Diagnosis>>> checked;
  for (size_t i = 0; i < found.size(); ++i) {
    const TracedLaunch launch = launch_from(found.at(i));
    checked.emplace_back(launch, faults_of(launch, chip_, compiled[i]));
  }
  Verdict& verdict = judging.verdict;
  for (const auto& entry : checked) {
    const auto& [launch, faults] = entry;
    const auto takes_its_place = [&](const auto& other) {
      return entry.first.is_tuned && other.first.kernel.name == entry.first.kernel.name && other.second.empty();
    };
    if (faults.empty()) add_advice(verdict, npu_advice(launch, chip_));
    if (faults.empty() || std::any_of(checked.begin(), checked.end(), takes_its_place)) continue;
    verdict.diagnosis = faults;
    verdict.kernels = {launch.kernel};
    const Compiled& account = compiled.at(&entry - checked.data());
    verdict.log = account ? account->log : "";
    const bool compiles =
        std::all_of(faults.begin(), faults.end(), [](auto& it) { return it.kind == "grid_too_large"; });
    throw Ruling{
        compiles ? Status::runtime_error : Status::compile_error,
        fmt::format("{}:{}: {} would not run on the {}. {} {}", judging.candidate.name, launch.kernel.line.value_or(1),
                    launch.kernel.name, chip_.name, faults[0].cause, faults[0].fix)};
  }
  judging.note(
      judging.machine.has_ascend_compiler
          ? fmt::format("Triton-Ascend {} compiles the kernels for the {}, as far as planning their buffers",
                        judging.machine.triton_ascend, chip_.name)
          : fmt::format("the traced kernels are within the {}'s limits; buffer use is an estimate, as the makers' "
                        "compiler is not installed",
                        chip_.name));
}

std::string AscendBackend::conclude(Judging& judging) const {
  if (!traits.has_other_device) {
    return fmt::format(
        "correct in Triton's interpreter, and within the {}'s limits on the grid, buffers "
        "and types; there is no NPU, so nothing ran on one and nothing was timed",
        chip_.name);
  }
  const std::string why_not = read_profiles(judging, chip_);
  judging.lap("profiling");
  return why_not.empty() ? speed_message(judging.verdict)
                         : fmt::format("correct on the NPU; {}, so nothing was timed", why_not);
}

/// A launch that is past the limits has been listed already.
void AscendBackend::list_failed_kernels(Judging& judging) const {
  if (judging.verdict.kernels.empty()) list_kernels(judging);
}

}  // namespace kw
