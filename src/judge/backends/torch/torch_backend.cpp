#include "judge/backends/torch/torch_backend.h"

#include <utility>

#include <cxxabi.h>
#include <fmt/core.h>

#include "hardware/chip.h"
#include "judge/core/worker_supply.h"
#include "judge/diagnose/tool_output.h"
#include "judge/protocol/torch.h"

namespace kw {
namespace {

constexpr size_t max_kernels = 200;

KernelProfile profile_of(const protocol::TritonKernel& found, const std::string& source) {
  KernelProfile kernel{.name = found.name,
                       .own = true,
                       .launches = found.launches,
                       .line = found.line ? found.line : line_defining(found.name, source),
                       .registers = found.registers,
                       .spill_bytes = found.spill_bytes,
                       .shared_bytes = found.shared_bytes,
                       .argument_bytes = found.argument_bytes,
                       .settings = found.settings,
                       .listings = found.listings.value_or(protocol::Listings{})};
  if (found.grid.size() == 3) kernel.grid = found.grid;
  if (found.threads) kernel.block = {*found.threads, 1, 1};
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
  std::vector<KernelProfile>& kernels = judging.verdict.kernels;
  for (protocol::Listings listings : judging.ask_candidate(protocol::ListNvrtcPrograms{judging.options.profile})) {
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

}  // namespace

WorkerPair TorchBackend::start_workers(Judging& judging, const std::string& key) const {
  const Lessons& lessons = judging.lessons;
  if (judging.server.reuses_workers() && !lessons.needs_all_queues && !lessons.needs_whole_gpu)
    return judging.supply.take_reused(judging.task);
  return judging.supply.take(key, judging.task, judging.options, /*one_queue=*/!lessons.needs_all_queues);
}

void TorchBackend::ready_candidate(Judging& judging) const {
  if (judging.on_gpu()) return;
  const JudgeOptions& options = judging.options;
  const Chip& chip = chip_named(options.chip.empty() ? "h100" : options.chip);
  protocol::Simulate request{
      .capability = chip.capability, .cores = chip.cores, .launch_budget_s = options.launch_budget_s()};
  if (options.profile || !options.chip.empty()) request.shared_bytes = chip.shared_bytes_per_block;
  ask(judging.workers->candidate, request, 60);
}

void TorchBackend::list_kernels(Judging& judging) const {
  const bool listings = judging.options.profile || (!judging.on_gpu() && !judging.options.chip.empty());
  judging.verdict.kernels.clear();
  for (const protocol::TritonKernel& found : judging.ask_candidate(protocol::ListTritonKernels{listings})) {
    if (judging.verdict.kernels.size() == max_kernels) break;
    KernelProfile& kernel = judging.verdict.kernels.emplace_back(profile_of(found, judging.code));
    if (!judging.options.profile) kernel.listings.clear();
  }
  list_nvrtc_kernels(judging);
}

std::string TorchBackend::conclude(Judging& judging) const {
  return judging.on_gpu() ? speed_message(judging.verdict)
                          : "correct in Triton's interpreter; there is no GPU, so nothing was timed";
}

std::string TorchBackend::speed_message(const Verdict& verdict) {
  return fmt::format("correct, and {:.2f}× as fast as eager PyTorch", verdict.speedup.value_or(0));
}

}  // namespace kw
