#include <cxxabi.h>
#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "judge/diagnosis.h"
#include "judge/judging.h"
#include "judge/pallas.h"
#include "judge/tool_output.h"

namespace kw {
namespace {

using nlohmann::json;

constexpr size_t max_kernels = 200;

template <typename T>
std::optional<T> optional_at(const json& object, const char* key) {
  return object.contains(key) && !object[key].is_null() ? std::optional(object[key].get<T>()) : std::nullopt;
}

std::vector<int64_t> extents_from(const json& found) {
  std::vector<int64_t> extents = found;
  return extents.size() == 3 ? extents : std::vector<int64_t>{};
}

KernelProfile triton_kernel_from(const json& found, const std::string& source) {
  KernelProfile kernel{
      .name = found.at("name"), .own = true, .launches = found.at("launches"), .line = optional_at<int>(found, "line")};
  if (!kernel.line) kernel.line = line_defining(kernel.name, source);
  kernel.grid = extents_from(found.at("grid"));
  if (const auto threads = optional_at<int64_t>(found, "threads")) kernel.block = {*threads, 1, 1};
  kernel.registers = optional_at<int>(found, "registers");
  kernel.spill_bytes = optional_at<int>(found, "spill_bytes");
  kernel.shared_bytes = optional_at<int64_t>(found, "shared_bytes");
  kernel.argument_bytes = found.at("argument_bytes").get<int64_t>();
  kernel.settings = found.at("settings").get<std::map<std::string, int64_t>>();
  if (found.contains("listings")) kernel.listings = found["listings"].get<std::map<std::string, std::string>>();
  if (kernel.listings.contains("ptxas")) {
    for (const KernelProfile& assembled : parse_ptxas(kernel.listings["ptxas"])) {
      kernel.registers = assembled.registers;
      kernel.spill_bytes = assembled.spill_bytes;
    }
  }
  return kernel;
}

/// As the device's trace spells it.
std::string demangled(const std::string& name) {
  if (!name.starts_with("_Z")) return name;
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr),
                                                    std::free);
  return text ? text.get() : name;
}

/// Their launches are known only from the device's trace.
void list_nvrtc_kernels(Judging& judging) {
  using Listings = std::map<std::string, std::string>;
  std::vector<KernelProfile>& kernels = judging.verdict.kernels;
  for (Listings listings : judging.ask_candidate("nvrtc_listings", {{"listings", judging.options.profile}})) {
    for (KernelProfile& kernel : parse_ptxas(listings["ptxas"])) {
      if (kernels.size() == max_kernels) return;
      kernel.name = demangled(kernel.name);
      kernel.own = true;
      kernel.line = line_defining(kernel.name, judging.code);
      if (judging.options.profile) kernel.listings = std::exchange(listings, {});
      kernels.push_back(std::move(kernel));
    }
  }
}

/// Adds one launch of the device's trace to the kernel that it belongs to.
void add_launch(const json& launch, const std::string& source, std::vector<KernelProfile>& kernels) {
  const std::string name = launch.at("name");
  const std::vector<int64_t> grid = extents_from(launch.at("grid"));
  auto kernel = std::find_if(kernels.begin(), kernels.end(),
                             [&](const KernelProfile& known) { return known.name == name && known.grid == grid; });
  if (kernel == kernels.end()) {
    kernel =
        std::find_if(kernels.begin(), kernels.end(), [&](const KernelProfile& known) { return known.name == name; });
  }
  if (kernel == kernels.end()) {
    const std::optional<int> line = line_defining(name, source);
    kernel = kernels.insert(kernel, {.name = name, .own = line.has_value(), .line = line, .grid = grid});
  }
  ++kernel->launches;
  if (kernel->grid.empty()) kernel->grid = grid;
  kernel->ms = kernel->ms.value_or(0) + launch.at("ms").get<double>();
  kernel->block = extents_from(launch.at("block"));
  kernel->registers = optional_at<int>(launch, "registers");
  kernel->shared_bytes = optional_at<int64_t>(launch, "shared_bytes");
}

void retry_if_streams_share_a_queue(Judging& judging, const json& launches) {
  const auto strays = [&](const json& launch) { return launch.at("stream") != launches.front().at("stream"); };
  if (judging.lessons.needs_all_queues || std::none_of(launches.begin(), launches.end(), strays)) return;
  judging.lessons.needs_all_queues = true;
  throw Retry{};
}

void trace_device(Judging& judging) {
  const json launches = judging.ask_candidate("trace");
  retry_if_streams_share_a_queue(judging, launches);
  // cuDNN has streams of its own.
  const TaskSizes& sizes = judging.sizes;
  bool& has_one_stream = judging.lessons.of_task.has_one_stream;
  if (!judging.lessons.needs_all_queues && !has_one_stream &&
      (sizes.has_convolution || sizes.is_recurrent || !sizes.complete)) {
    // Launches stay slower in a process after a trace, and a shared reference is still to be timed for others.
    const bool is_shared = judging.workers->reference.shared() != nullptr;
    retry_if_streams_share_a_queue(judging,
                                   is_shared ? judging.ask_candidate("trace_task") : judging.ask_reference("trace"));
    has_one_stream = true;
  }
  std::vector<KernelProfile>& kernels = judging.verdict.kernels;
  if (launches.empty()) {
    const auto is_launched = [](const KernelProfile& kernel) { return kernel.launches > 0; };
    if (judging.work == OwnWork::real && std::none_of(kernels.begin(), kernels.end(), is_launched)) {
      throw Ruling{Status::unsupported,
                   "the answer is right, but the GPU's trace is empty, so whose kernels made it cannot be told"};
    }
    return judging.note("the GPU's trace is empty, so coverage is unknown and only Triton's launches count");
  }
  for (KernelProfile& kernel : kernels) kernel.launches = 0;
  for (const json& launch : launches) add_launch(launch, judging.code, kernels);
  std::erase_if(kernels, [](const KernelProfile& kernel) { return kernel.grid.empty() && kernel.launches == 0; });
  double own_ms = 0;
  double all_ms = 0;
  for (KernelProfile& kernel : kernels) {
    const double ms = kernel.ms.value_or(0);
    all_ms += ms;
    own_ms += kernel.own ? ms : 0;
    if (!kernel.argument_bytes || ms <= 0) continue;
    // A kernel that seems to beat the memory's rate does not touch all of its tensors.
    const double share = 1e3 * static_cast<double>(*kernel.argument_bytes) / judging.machine.memory_bytes_per_s / ms;
    if (share <= 1) kernel.roofline_share = share;
  }
  if (all_ms > 0) judging.verdict.coverage = own_ms / all_ms;
}

std::string run_tool(Judging& judging, const std::vector<std::string>& command) {
  judging.announce(fmt::format("running {}", command.front()));
  Worker worker = judging.server.spawn({.module = "kernelwright.worker.inspection", .confined = false});
  const json request = {
      {"command", command}, {"task", judging.task}, {"text", judging.code}, {"name", judging.candidate.name}};
  try {
    const json output = worker.call("run_under", request, judging.options.timeout_s);
    if (!output.is_null()) return output;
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

void list_triton_kernels(Judging& judging) {
  if (judging.verdict.jax) return list_pallas_kernels(judging);
  const bool listings = judging.options.profile || (!judging.on_gpu() && !judging.options.chip.empty());
  judging.verdict.kernels.clear();
  for (const json& found : judging.ask_candidate("triton_kernels", {{"listings", listings}})) {
    if (judging.verdict.kernels.size() == max_kernels) break;
    KernelProfile& kernel = judging.verdict.kernels.emplace_back(triton_kernel_from(found, judging.code));
    if (!judging.options.profile) kernel.listings.clear();
  }
  list_nvrtc_kernels(judging);
}

void account_for_kernels(Judging& judging) {
  Verdict& verdict = judging.verdict;
  list_triton_kernels(judging);
  // The others need not wait while the profiler starts: a small task's kernels are too short to be interrupted.
  if (judging.is_in_gpu_group()) judging.take_gpu(GpuUse::shared);
  if (judging.on_gpu()) trace_device(judging);
  judging.lap("tracing");
  int launches = 0;
  for (const KernelProfile& kernel : verdict.kernels)
    launches += kernel.own ? std::clamp(kernel.launches, 0, 1 << 20) : 0;
  verdict.own_launches = launches;
  if (launches > 0 && judging.work == OwnWork::real) return;

  verdict.coverage = 0;
  const bool only_copies = judging.work == OwnWork::copies;
  if (!judging.options.allow_library) verdict.diagnosis = {diagnose_decoy(verdict, launches, only_copies)};
  const char* how = launches == 0 ? "the candidate launches no kernel of its own"
                    : only_copies ? "the candidate's own kernels only copy what PyTorch computes"
                                  : "it is the same without the candidate's own kernels";
  throw Ruling{judging.options.allow_library ? Status::pass : Status::decoy,
               fmt::format("the answer is right, but {}", how)};
}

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
