#include "hardware/device.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace kw {

namespace {

/// "NVIDIA GeForce RTX 4090" gives "geforce rtx 4090".
std::string short_name(std::string name) {
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  constexpr std::string_view kMaker = "nvidia ";
  return name.starts_with(kMaker) ? name.substr(kMaker.size()) : name;
}

/// By the start of a name. In the 950 series, the digit after "95" gives the cores. In the others, the fewest cores
/// suit an unknown member best.
constexpr std::array<std::pair<std::string_view, std::string_view>, 12> kNpuSeries{{
    {"Ascend910B", "910b4"},
    {"Ascend910_93", "910_9362"},
    {"Ascend910_957", "950pr_9579"},
    {"Ascend910_958", "950pr_9589"},
    {"Ascend910_959", "950pr_9599"},
    {"Ascend950PR_957", "950pr_9579"},
    {"Ascend950PR_958", "950pr_9589"},
    {"Ascend950PR_959", "950pr_9599"},
    {"Ascend950DT_957", "950pr_9579"},
    {"Ascend950DT_958", "950pr_9589"},
    {"Ascend950DT_959", "950pr_9599"},
    {"Ascend950DT_95A", "950pr_9599"},
}};

}  // namespace

const Chip& chip_of(const Gpu& gpu) {
  const Chip& known = chip_like(gpu.name, gpu.capability);
  std::string name = short_name(gpu.name);
  const auto limits = [](const auto& of) { return std::tuple(of.capability, of.cores, of.shared_bytes_per_block); };
  if (limits(gpu) == limits(known) && name.find(known.name) != std::string::npos) return known;

  static std::mutex mutex;
  static std::map<std::pair<std::string, decltype(limits(gpu))>, Chip> met;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = met.try_emplace({std::move(name), limits(gpu)});
  if (is_new) {
    const double share = static_cast<double>(gpu.cores) / known.cores;
    entry->second = {entry->first.first, gpu.capability, gpu.cores, gpu.shared_bytes_per_block, gpu.l2_bytes,
                     // A GPU that shares the host's memory may not say how fast that is.
                     gpu.memory_bytes_per_s > 0 ? gpu.memory_bytes_per_s : share * known.memory_bytes_per_s,
                     share * known.float32_flops, share * known.tf32_flops, share * known.half_flops};
  }
  return entry->second;
}

const Chip& chip_of_npu(std::string_view soc) {
  // A variant adds to its chip's name, as Ascend910B4-1 does, and follows it in the table.
  const Chip* found = nullptr;
  for (const Chip& chip : chips()) {
    if (chip.npu && soc.starts_with(chip.npu->soc)) found = &chip;
  }
  if (found != nullptr) return *found;
  for (const auto& [start, name] : kNpuSeries) {
    if (soc.starts_with(start)) return chip_named(name);
  }
  throw UserError(fmt::format("the limits of the {} are not known: name the most similar NPU with --chip", soc));
}

}  // namespace kw
