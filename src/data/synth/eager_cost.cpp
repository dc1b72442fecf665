#include "data/synth/eager_cost.h"

#include <algorithm>

#include "hardware/chip.h"

namespace kw {

namespace {

constexpr double kLaunchS = 4e-6;
constexpr double kShareOfBandwidth = 0.7;
constexpr double kShareOfPeak = 0.5;
constexpr double kSortPasses = 12;
constexpr double kProductFlopsPerByte = 2;
/// From Python to a first Triton kernel.
constexpr double kCallMs = 0.03;

/// How many times the bytes that it must move an operator takes as long as.
double passes_of(const std::string& op) {
  const auto has = [&](std::initializer_list<const char*> words) {
    return std::any_of(words.begin(), words.end(),
                       [&](const char* word) { return op.find(word) != std::string::npos; });
  };
  if (has({"sort", "median", "kthvalue", "topk", "cummax", "logcumsumexp"})) return kSortPasses;
  return has({"cum", "pool", "upsample", "pad", "scatter", "convolution", "norm", "logsumexp", "im2col"}) ? 3 : 1;
}

}  // namespace

EagerCost eager_cost_of(const Trace& nodes) {
  const Chip& chip = chip_named("h100");
  EagerCost cost;
  for (const TracedNode& node : nodes) {
    if (node.op == "state") cost.weights += node.elements();
    if (node.op == "state" || node.is_view || node.is_reshape()) continue;
    cost.most_elements = std::max(cost.most_elements, node.elements());
    if (node.op == "input" || node.part > 0) continue;
    double bytes = node.bytes();
    // A lookup reads only the rows that it gives.
    for (const size_t read : node.reads) bytes += node.op == "embedding" ? node.bytes() / 2 : nodes[read].bytes();
    const double flops = flops_of(nodes, node);
    const double peak = node.width == 2            ? chip.half_flops
                        : node.op == "convolution" ? chip.tf32_flops / 2
                                                   : chip.float32_flops;
    cost.flops += flops;
    const double ms =
        1e3 * std::max({kLaunchS, passes_of(node.op) * bytes / (kShareOfBandwidth * chip.memory_bytes_per_s),
                        flops / (kShareOfPeak * peak)});
    cost.ms += ms;
    if (flops > kProductFlopsPerByte * bytes || passes_of(node.op) == kSortPasses) cost.unfusable_ms += ms;
  }
  return cost;
}

double room_of(const EagerCost& cost, double bytes) {
  const double moving_ms = 1e3 * bytes / (kShareOfBandwidth * chip_named("h100").memory_bytes_per_s);
  return cost.ms / (std::max(cost.unfusable_ms, moving_ms) + kCallMs);
}

}  // namespace kw
