#include <fmt/core.h>

#include <algorithm>

#include "judge/core/judging.h"
#include "judge/diagnose/diagnosis.h"
#include "judge/diagnose/tool_output.h"

namespace kw {
namespace {

std::string run_tool(Judging& judging, const std::vector<std::string>& command) {
  judging.announce(fmt::format("running {}", command.front()));
  Worker worker = judging.server.spawn({.module = "kernelwright.worker.inspection", .confined = false});
  const protocol::RunUnder request{command, judging.task, judging.code, judging.candidate.name};
  try {
    if (const std::optional<std::string> output = ask(worker, request, judging.options.timeout_s)) return *output;
    judging.note(fmt::format("{} is not installed", command.front()));
  } catch (const WorkerFailure& failure) {
    judging.note(fmt::format("{} failed: {}", command.front(), failure.what()));
  }
  return "";
}

void add_counters(Judging& judging) {
  const std::string output =
      run_tool(judging, {"ncu", "--csv", "--print-units", "base", "--clock-control", "none", "--profile-from-start",
                         "off", "--launch-count", "64", "--metrics", std::string(ncu_metrics())});
  const std::vector<KernelProfile> measured = parse_ncu(output);
  if (measured.empty() && !output.empty())
    judging.note("ncu gave no counters: " + output.substr(output.size() - std::min<size_t>(output.size(), 300)));
  for (KernelProfile& kernel : judging.verdict.kernels) {
    for (const KernelProfile& launch : measured) {
      if (!kernel.own || !kernel.counters.empty() || base_name(launch.name) != base_name(kernel.name)) continue;
      kernel.counters = launch.counters;
      kernel.roofline_share = launch.roofline_share;
    }
  }
}

}  // namespace

void inspect_with_tools(Judging& judging) {
  std::vector<Diagnosis>& diagnosis = judging.verdict.diagnosis;
  const bool strayed = std::any_of(diagnosis.begin(), diagnosis.end(),
                                   [](const Diagnosis& found) { return found.kind == "illegal_address"; });
  if (!strayed && judging.verdict.status != Status::pass) return;
  judging.take_gpu(strayed ? GpuUse::shared : GpuUse::exclusive);
  if (!strayed) {
    add_counters(judging);
  } else if (auto found = diagnose_sanitizer(
                 run_tool(judging, {"compute-sanitizer", "--print-limit", "1", "--show-backtrace", "device"}));
             !found.empty()) {
    diagnosis = std::move(found);
  }
  judging.lap("profiling");
}

}  // namespace kw
