#include "search/capture.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "judge/judge.h"

namespace kw {

Capture capture(ForkServer& server, const Task& task, double timeout_s) {
  if (is_jax(task) && server.machine().jax.empty())
    throw WorkerFailure(WorkerFailure::Kind::raised, std::string(kInstallJax));
  const char* module = is_jax(task) ? "kernelwright.pallas.capture" : "kernelwright.tuning.tracer";
  const nlohmann::json reply =
      server.spawn({.module = module, .uses_gpu = false}).call("trace", {{"task", task}}, timeout_s);
  const std::string json = reply.at("graph");
  return {parse_source_graph(json), {reply.at("tf32_matmul"), reply.at("tf32_convolution")}, json};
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
