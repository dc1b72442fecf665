#include "search/capture.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "hardware/device.h"
#include "judge/judge.h"
#include "judge/process/releases.h"

namespace kw {

Capture capture(ForkServer& server, const Task& task, double timeout_s, const CaptureOptions& options) {
  if (task.is_training) throw UserError("a file for training comes from optimize --train");
  if (is_jax(task) && (options.is_frozen || !options.dynamic_axes.empty()))
    throw UserError("--dynamic and --freeze are for PyTorch tasks");
  if (is_jax(task) && server.machine().jax.empty())
    throw WorkerFailure(WorkerFailure::Kind::raised, std::string(kInstallJax));
  const char* module = is_jax(task) ? "kernelwright.pallas.capture" : "kernelwright.tuning.tracer";
  nlohmann::json request = {{"task", task}};
  if (!is_jax(task))
    request.update({{"dynamic_axes", options.dynamic_axes}, {"frozen", options.is_frozen}, {"lean", options.is_lean}});
  const nlohmann::json reply = server.spawn({.module = module, .uses_gpu = false}).call("trace", request, timeout_s);
  const std::string json = reply.at("graph");
  Capture captured{parse_source_graph(json), {reply.at("tf32_matmul"), reply.at("tf32_convolution")}, json};
  if (!captured.graph.sizes.empty()) nlohmann::json::parse(json).at("other_shapes").get_to(captured.other_shapes);
  return captured;
}

const Chip& chip_of(const Machine& machine) {
  if (machine.gpu.empty()) return chip_named("h100");
  return chip_of(Gpu{machine.gpu, machine.capability, machine.gpu_cores, machine.shared_bytes_per_block,
                     machine.l2_bytes, machine.memory_bytes_per_s});
}

const Chip& chip_for(const Task& task, const std::string& named, const Machine& machine) {
  const Chip& chip = named.empty() ? chip_of(machine) : chip_named(named);
  if (is_jax(task) && chip.is_gpu() && !has_pallas_triton(machine)) {
    throw UserError(
        fmt::format("kernels for a GPU are written for Pallas's Triton back end, which JAX {} no longer has: "
                    "pip install 'jax<0.12', or name a TPU with --chip",
                    machine.jax));
  }
  return chip;
}

}  // namespace kw
