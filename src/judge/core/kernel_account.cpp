#include <fmt/core.h>

#include <algorithm>

#include "judge/core/backend.h"
#include "judge/diagnose/diagnosis.h"
#include "judge/diagnose/tool_output.h"

namespace kw {
namespace {

using Launches = std::vector<protocol::DeviceLaunch>;

std::vector<int64_t> three_or_none(const std::vector<int64_t>& extents) {
  return extents.size() == 3 ? extents : std::vector<int64_t>{};
}

/// Adds one launch of the device's trace to the kernel that it belongs to.
void add_launch(const protocol::DeviceLaunch& launch, const std::string& source, std::vector<KernelProfile>& kernels) {
  const std::string& name = launch.name;
  const std::vector<int64_t> grid = three_or_none(launch.grid);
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
  kernel->ms = kernel->ms.value_or(0) + launch.ms;
  kernel->block = three_or_none(launch.block);
  kernel->registers = launch.registers;
  kernel->shared_bytes = launch.shared_bytes;
}

void retry_if_streams_share_a_queue(Judging& judging, const Launches& launches) {
  const auto strays = [&](const auto& launch) { return launch.stream != launches.front().stream; };
  if (judging.lessons.needs_all_queues || std::none_of(launches.begin(), launches.end(), strays)) return;
  judging.lessons.needs_all_queues = true;
  throw Retry{};
}

void trace_device(Judging& judging) {
  const Launches launches = judging.ask_candidate(protocol::TraceDevice{});
  retry_if_streams_share_a_queue(judging, launches);
  bool& has_one_stream = judging.lessons.of_task.has_one_stream;
  if (!judging.lessons.needs_all_queues && !has_one_stream && judging.sizes.may_use_cudnn()) {
    // Launches stay slower in a process after a trace, and a shared reference is still to be timed for others.
    const bool is_shared = judging.workers->reference.shared() != nullptr || judging.reuses_workers();
    retry_if_streams_share_a_queue(judging, is_shared ? judging.ask_candidate(protocol::TraceTask{})
                                                      : judging.ask_reference(protocol::TraceDevice{}));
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
  for (const protocol::DeviceLaunch& launch : launches) add_launch(launch, judging.code, kernels);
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

}  // namespace

void account_for_kernels(Judging& judging) {
  Verdict& verdict = judging.verdict;
  judging.backend.list_kernels(judging);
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

}  // namespace kw
