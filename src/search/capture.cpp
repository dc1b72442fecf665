#include "search/capture.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "compiler/targets/pallas/mosaic/limits.h"
#include "compiler/targets/pallas/pallas_machine.h"
#include "hardware/device.h"
#include "judge/judge.h"
#include "judge/process/releases.h"

namespace kw {

const char* capturing_module(const Task& task) {
  return is_jax(task) ? "kernelwright.pallas.capture" : "kernelwright.tuning.tracer";
}

Capture capture(ForkServer& server, const Task& task, double timeout_s, const CaptureOptions& options) {
  if (task.is_training) throw UserError("a file for training comes from optimize --train");
  if (is_jax(task) && (options.is_frozen || !options.dynamic_axes.empty()))
    throw UserError("--dynamic and --freeze are for PyTorch tasks");
  if (is_jax(task) && server.machine().jax.empty())
    throw WorkerFailure(WorkerFailure::Kind::raised, std::string(kInstallJax));
  nlohmann::json request = {{"task", task}};
  if (!is_jax(task))
    request.update({{"dynamic_axes", options.dynamic_axes}, {"frozen", options.is_frozen}, {"lean", options.is_lean}});
  const nlohmann::json reply =
      server.spawn({.module = capturing_module(task), .uses_gpu = false}).call("trace", request, timeout_s);
  const std::string json = reply.at("graph");
  Capture captured{parse_source_graph(json), {reply.at("tf32_matmul"), reply.at("tf32_convolution")}, json};
  if (const auto itself = reply.find("itself"); itself != reply.end() && itself->is_string()) captured.itself = *itself;
  if (!captured.graph.sizes.empty()) nlohmann::json::parse(json).at("other_shapes").get_to(captured.other_shapes);
  return captured;
}

const Chip& chip_of(const Machine& machine) {
  if (machine.gpu.empty()) return chip_named("h100");
  return chip_of(Gpu{machine.gpu, machine.capability, machine.gpu_cores, machine.shared_bytes_per_block,
                     machine.l2_bytes, machine.memory_bytes_per_s});
}

const Chip& chip_for(const std::string& named, const Machine& machine) {
  return named.empty() ? chip_of(machine) : chip_named(named);
}

std::optional<Decision> settle_back_end(Choices& choices, const Task& task, const Chip& chip, const Machine& machine) {
  if (!is_jax(task) || !chip.is_gpu()) return std::nullopt;
  // Mosaic leaves products to JAX on other GPUs, and without a GPU the judge can run only some of Mosaic's kernels.
  const bool suits_mosaic =
      mosaic::has_wgmma(chip.capability) && mosaic::has_wgmma(machine.capability) && machine.jax_has_cuda;
  std::vector<std::string> options{kMosaicGpu};
  if (has_pallas_triton(machine)) options.insert(suits_mosaic ? options.end() : options.begin(), "triton");
  std::string& chosen = choices.decisions[kPallasBackEnd];
  if (std::ranges::count(options, chosen) == 0) chosen = options[0];
  return Decision{kPallasBackEnd, options, chosen};
}

}  // namespace kw
