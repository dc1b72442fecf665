#include "judge/backends/ascend/npu_timing.h"

#include <fmt/core.h>

#include <algorithm>

#include "judge/diagnose/msprof.h"
#include "judge/protocol/ascend.h"

namespace kw {
namespace {

constexpr std::string_view call_marker = "kernelwright_call_begins";
/// The runtime keeps this much of the end of a kernel's name.
constexpr size_t longest_name = 49;

/// The tasks of each of the last calls; nothing if the table does not hold so many.
std::vector<std::vector<NpuTask>> timed_calls_in(const std::string& table) {
  std::vector<std::vector<NpuTask>> calls;
  for (const NpuTask& task : parse_msprof(table).value_or(std::vector<NpuTask>{})) {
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

void credit_kernels(Judging& judging, const Chip& chip, const std::vector<std::vector<NpuTask>>& calls) {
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
    for (Diagnosis& found : kernel.own ? diagnose_msprof(runs, &chip) : std::vector<Diagnosis>{}) {
      found.line = kernel.line;
      judging.verdict.diagnosis.push_back(std::move(found));
    }
  }
  judging.verdict.coverage = own_us / all_us;
}

}  // namespace

Worker start_ascend_tools(Judging& judging) {
  return judging.server.spawn({.module = "kernelwright.worker.ascend_python"});
}

std::string read_profiles(Judging& judging, const Chip& chip) {
  judging.announce("reading msprof's tables");
  const std::optional<std::string> table = judging.ask_candidate(protocol::FinishProfile{});
  if (!table) return "msprof is not installed";
  const auto calls = timed_calls_in(*table);
  if (calls.empty()) return "msprof's table does not hold the candidate's calls";
  credit_kernels(judging, chip, calls);
  std::vector<std::vector<NpuTask>> reference_calls;
  try {
    const protocol::ProfileReference request{judging.task, npu_timed_calls + 1};
    reference_calls = timed_calls_in(ask(start_ascend_tools(judging), request, judging.options.timeout_s).value_or(""));
  } catch (const WorkerFailure& failure) {
    return fmt::format("the reference does not run on the NPU ({})", failure.what());
  }
  if (reference_calls.empty()) return "msprof's table does not hold the reference's calls";
  report_times(judging.verdict, timing_of(reference_calls), timing_of(calls));
  judging.note("times are the sums of msprof's task durations, without the host's launch costs");
  return "";
}

}  // namespace kw
