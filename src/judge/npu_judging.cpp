#include "judge/npu_judging.h"

#include <fmt/core.h>

#include <algorithm>

#include "judge/msprof.h"
#include "judge/npu_limits.h"

namespace kw {
namespace {

using nlohmann::json;

constexpr size_t max_launches = 200;
constexpr size_t max_advice = 8;
constexpr std::string_view call_marker = "kernelwright_call_begins";
/// The runtime keeps this much of the end of a kernel's name.
constexpr size_t longest_name = 49;

Worker start_tools(Judging& judging) { return judging.server.spawn({.module = "kernelwright.worker.ascend_python"}); }

TracedLaunch launch_from(const json& found) {
  TracedLaunch launch{.kernel = {.name = found.at("name"), .own = true, .line = found.at("line").get<int>()},
                      .pointers = found.at("pointers"),
                      .programs = found.at("programs"),
                      .multibuffer = found.at("multibuffer"),
                      .is_tuned = found.at("is_tuned")};
  launch.kernel.settings = found.at("settings").get<std::map<std::string, int64_t>>();
  for (const std::string type : found.at("types")) launch.values.push_back(traced_type(type));
  for (const json& operation : found.at("operations")) {
    const TracedOperation& added =
        launch.operations.emplace_back(TracedOperation{operation.at(0), operation.at(1), operation.at(2)});
    for (const std::vector<size_t>* values : {&added.operands, &added.results}) {
      if (std::any_of(values->begin(), values->end(), [&](size_t value) { return value >= launch.values.size(); }))
        throw Ruling{Status::crash, "a worker's trace of a kernel makes no sense"};
    }
  }
  return launch;
}

/// What the makers' compiler says of each launch; null for all if it is not installed or does not answer.
json compiled_by_makers(Judging& judging, const json& launches) {
  if (judging.machine.has_ascend_compiler) {
    json kernels = json::array();
    for (const json& launch : launches)
      kernels.push_back({{"standalone", launch.at("standalone")}, {"multibuffer", launch.at("multibuffer") == true}});
    try {
      const json request = {{"soc", npu_of(judging)->npu.value_or(NpuLimits{}).soc}, {"kernels", kernels}};
      return start_tools(judging).call("compile_kernels", request, judging.options.timeout_s);
    } catch (const WorkerFailure& failure) {
      throw Ruling{failure.kind == WorkerFailure::Kind::timeout ? Status::timeout : Status::compile_error,
                   fmt::format("Triton-Ascend's compiler did not finish: {}", failure.what())};
    }
  }
  return json::array_t(launches.size());
}

std::vector<Diagnosis> faults_of(const TracedLaunch& launch, const Chip& chip, const json& compiled) {
  std::vector<Diagnosis> faults = npu_refusals(launch, chip);
  if (compiled.is_null()) {
    const std::vector<Diagnosis> overflows = npu_overflows(launch, chip);
    faults.insert(faults.end(), overflows.begin(), overflows.end());
  } else if (compiled.at("is_planned") != true) {
    const std::string log = compiled.at("log");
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

/// The tasks of each of the last calls; nothing if the table does not hold so many.
std::vector<std::vector<NpuTask>> timed_calls_in(const json& table) {
  std::vector<std::vector<NpuTask>> calls;
  for (const NpuTask& task : parse_msprof(table.get<std::string>()).value_or(std::vector<NpuTask>{})) {
    if (task.name.find(call_marker) != std::string::npos) {
      calls.emplace_back();
    } else if (!calls.empty()) {
      calls.back().push_back(task);
    }
  }
  if (calls.size() <= npu_timed_calls) return {};
  calls.erase(calls.begin(), calls.end() - npu_timed_calls);
  return std::any_of(calls.begin(), calls.end(), [](const auto& call) { return call.empty(); }) ? decltype(calls){}
                                                                                                : calls;
}

Timing timing_of(const std::vector<std::vector<NpuTask>>& calls) {
  std::vector<double> times;
  for (const std::vector<NpuTask>& call : calls) times.push_back(merged(call).us / 1e3);
  const Estimate estimate = estimate_median(times);
  return {estimate.median, estimate.interval, estimate.median, npu_timed_calls};
}

void credit_kernels(Judging& judging, const std::vector<std::vector<NpuTask>>& calls) {
  std::vector<KernelProfile>& kernels = judging.verdict.kernels;
  std::map<size_t, std::vector<NpuTask>> by_kernel;
  for (const std::vector<NpuTask>& call : calls) {
    for (const NpuTask& task : call) {
      // The runtime may add to a name, so the longest that fits is taken.
      size_t best = kernels.size();
      for (size_t i = 0; i < kernels.size(); ++i) {
        const std::string& name = kernels[i].name;
        const bool fits = kernels[i].own
                              ? task.name.starts_with(name.substr(name.size() - std::min(name.size(), longest_name)))
                              : task.name == name;
        if (fits && (best == kernels.size() || name.size() > kernels[best].name.size())) best = i;
      }
      if (best == kernels.size()) kernels.push_back({.name = task.name});
      by_kernel[best].push_back(task);
    }
  }
  double own_us = 0;
  double all_us = 0;
  for (const auto& [index, runs] : by_kernel) {
    KernelProfile& kernel = kernels[index];
    const NpuTask all = merged(runs);
    kernel.launches = static_cast<int>(runs.size()) / npu_timed_calls;
    kernel.ms = all.us / 1e3 / npu_timed_calls;
    kernel.grid = {all.programs, 1, 1};
    kernel.counters = all.ratios;
    all_us += all.us;
    own_us += kernel.own ? all.us : 0;
    for (Diagnosis& found : kernel.own ? diagnose_msprof(runs, npu_of(judging)) : std::vector<Diagnosis>{}) {
      found.line = kernel.line;
      judging.verdict.diagnosis.push_back(std::move(found));
    }
  }
  judging.verdict.coverage = own_us / all_us;
}

/// Why nothing was timed; empty if it was.
std::string read_profiles(Judging& judging) {
  judging.announce("reading msprof's tables");
  const json table = judging.ask_candidate("finish_profile");
  if (table.is_null()) return "msprof is not installed";
  const auto calls = timed_calls_in(table);
  if (calls.empty()) return "msprof's table does not hold the candidate's calls";
  credit_kernels(judging, calls);
  std::vector<std::vector<NpuTask>> reference_calls;
  try {
    const json request = {{"task", judging.task}, {"calls", npu_timed_calls + 1}};
    reference_calls =
        timed_calls_in(start_tools(judging).call("profile_reference", request, judging.options.timeout_s));
  } catch (const WorkerFailure& failure) {
    return fmt::format("the reference does not run on the NPU ({})", failure.what());
  }
  if (reference_calls.empty()) return "msprof's table does not hold the reference's calls";
  const Timing candidate = timing_of(calls);
  const Timing reference = timing_of(reference_calls);
  Verdict& verdict = judging.verdict;
  verdict.candidate = candidate;
  verdict.reference = reference;
  verdict.speedup = reference.ms / candidate.ms;
  verdict.speedup_interval = {reference.interval_ms.low / candidate.interval_ms.high,
                              reference.interval_ms.high / candidate.interval_ms.low};
  judging.note("times are the sums of msprof's task durations, without the host's launch costs");
  return "";
}

}  // namespace

const Chip* npu_of(const Judging& judging) {
  const Chip* chip = judging.options.chip.empty() ? nullptr : &chip_named(judging.options.chip);
  return chip != nullptr && chip->npu ? chip : nullptr;
}

bool runs_on_npu(const Judging& judging) { return npu_of(judging) != nullptr && !judging.machine.npu.empty(); }

void prepare_for_npu(Judging& judging) {
  Worker& worker = judging.workers->candidate;
  const double timeout_s = judging.options.timeout_s;
  if (runs_on_npu(judging)) {
    judging.verdict.device = judging.machine.npu;
    worker = judging.server.spawn({.module = "kernelwright.worker.npu_candidate"});
    worker.call("start", {}, timeout_s);
    return;
  }
  const Chip& chip = *npu_of(judging);
  const NpuLimits limits = chip.npu.value_or(NpuLimits{});
  worker.call("simulate_npu",
              {{"soc", limits.soc},
               {"cube_cores", limits.cube_cores},
               {"vector_cores", chip.cores},
               {"launch_budget_s", timeout_s / 6}},
              60);
  const auto trace = [&](const Task& task) {
    return worker.call("trace_for_npu", {{"task", task}, {"text", judging.code}, {"name", judging.candidate.name}},
                       timeout_s);
  };
  if (const json why = trace(judging.task); !why.is_null()) {
    judging.note(
        fmt::format("only launches that were interpreted are held against the {}'s limits, since a call on fake "
                    "tensors ends early: {:.200}",
                    chip.name, why.get<std::string>()));
  }
  if (judging.task.overrides.empty()) return;
  Task whole = judging.task;
  whole.overrides.clear();
  const json why = trace(whole);
  judging.note(why.is_null() ? "the limits were checked at the task's own sizes too, without --set"
                             : fmt::format("the limits were not checked at the task's own sizes: {:.200}",
                                           why.get<std::string>()));
}

void check_npu_limits(Judging& judging) {
  if (npu_of(judging) == nullptr || runs_on_npu(judging)) return;
  const Chip& chip = *npu_of(judging);
  const json found = judging.ask_candidate("npu_launches");
  if (found.empty()) return;
  if (found.size() > max_launches)
    throw Ruling{Status::unsupported, fmt::format("more than {} different launches cannot be checked", max_launches)};
  const json compiled = compiled_by_makers(judging, found);
  std::vector<std::pair<TracedLaunch, std::vector<Diagnosis>>> checked;
  for (size_t i = 0; i < found.size(); ++i) {
    const TracedLaunch launch = launch_from(found.at(i));
    checked.emplace_back(launch, faults_of(launch, chip, compiled.at(i)));
  }
  Verdict& verdict = judging.verdict;
  for (const auto& entry : checked) {
    const auto& [launch, faults] = entry;
    const auto takes_its_place = [&](const auto& other) {
      return entry.first.is_tuned && other.first.kernel.name == entry.first.kernel.name && other.second.empty();
    };
    if (faults.empty()) add_advice(verdict, npu_advice(launch, chip));
    if (faults.empty() || std::any_of(checked.begin(), checked.end(), takes_its_place)) continue;
    verdict.diagnosis = faults;
    verdict.kernels = {launch.kernel};
    const json& account = compiled.at(&entry - checked.data());
    verdict.log = account.is_null() ? "" : account.at("log");
    const bool compiles =
        std::all_of(faults.begin(), faults.end(), [](auto& it) { return it.kind.find("grid") != std::string::npos; });
    throw Ruling{
        compiles ? Status::runtime_error : Status::compile_error,
        fmt::format("{}:{}: {} would not run on the {}. {} {}", judging.candidate.name, launch.kernel.line.value_or(1),
                    launch.kernel.name, chip.name, faults[0].cause, faults[0].fix)};
  }
  judging.note(
      judging.machine.has_ascend_compiler
          ? fmt::format("Triton-Ascend {} compiles the kernels for the {}, as far as planning their buffers",
                        judging.machine.triton_ascend, chip.name)
          : fmt::format("the traced kernels are within the {}'s limits; buffer use is an estimate, as the makers' "
                        "compiler is not installed",
                        chip.name));
}

Ruling conclude_for_npu(Judging& judging) {
  if (!runs_on_npu(judging)) {
    return {Status::pass,
            fmt::format("correct in Triton's interpreter, and within the {}'s limits on the grid, buffers "
                        "and types; there is no NPU, so nothing ran on one and nothing was timed",
                        npu_of(judging)->name)};
  }
  const std::string why_not = read_profiles(judging);
  judging.lap("profiling");
  return {Status::pass, why_not.empty() ? fmt::format("correct, and {:.2f}× as fast as eager PyTorch",
                                                      judging.verdict.speedup.value_or(0))
                                        : fmt::format("correct on the NPU; {}, so nothing was timed", why_not)};
}

}  // namespace kw
