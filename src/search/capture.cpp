#include "search/capture.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "judge/judge.h"

namespace kw {

Capture capture(ForkServer& server, const Task& task, double timeout_s, const CaptureOptions& options) {
  if (is_jax(task) && (options.is_frozen || !options.dynamic_axes.empty()))
    throw UserError("--dynamic and --freeze are for PyTorch tasks");
  if (is_jax(task) && server.machine().jax.empty())
    throw WorkerFailure(WorkerFailure::Kind::raised, std::string(kInstallJax));
  const char* module = is_jax(task) ? "kernelwright.pallas.capture" : "kernelwright.tuning.tracer";
  nlohmann::json request = {{"task", task}};
  if (!is_jax(task)) request.update({{"dynamic_axes", options.dynamic_axes}, {"frozen", options.is_frozen}});
  const nlohmann::json reply = server.spawn({.module = module, .uses_gpu = false}).call("trace", request, timeout_s);
  const std::string json = reply.at("graph");
  Capture captured{parse_source_graph(json), {reply.at("tf32_matmul"), reply.at("tf32_convolution")}, json};
  if (!captured.graph.sizes.empty()) nlohmann::json::parse(json).at("other_shapes").get_to(captured.other_shapes);
  return captured;
}

const Chip& chip_of(const Machine& machine) {
  if (machine.gpu.empty()) return chip_named("h100");
  std::string name = machine.gpu;
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto likeness = [&](const Chip& chip) {
    const bool same_kind = chip.capability == machine.capability;
    // Kernels planned for the least shared memory fit an unknown GPU best.
    return std::tuple(chip.is_gpu(), same_kind, same_kind && name.find(chip.name) != std::string::npos,
                      -chip.shared_bytes_per_block);
  };
  return *std::max_element(chips().begin(), chips().end(),
                           [&](const Chip& left, const Chip& right) { return likeness(left) < likeness(right); });
}

}  // namespace kw
