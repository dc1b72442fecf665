#include "hardware/chip.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <string>
#include <tuple>

#include "base/error.h"

namespace kw {

namespace {

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = kKiB * kKiB;

/// The members of a series differ only in their cores. Limits are from AscendNPU-IR's target table. Rates are those of
/// a 910B's core at 1.8 GHz, and serve only to rank plans.
constexpr Chip ascend(std::string_view name, std::string_view soc, int cube_cores) {
  const bool is_950 = soc.starts_with("Ascend950");
  const double half_flops = cube_cores * 2 * 4096 * 1.8e9;
  return {name,
          0,
          2 * cube_cores,
          0,
          192 * kMiB,
          1.8e12,
          2 * cube_cores * 128 * 1.8e9,
          half_flops / 2,
          half_flops,
          NpuLimits{soc, cube_cores, (is_950 ? 248 : 192) * kKiB, 512 * kKiB, (is_950 ? 256 : 128) * kKiB, 65535, 32,
                    512, false}};
}

/// From JAX's own table. A float32 product takes six bfloat16 ones. VMEM stands where a GPU has its L2.
constexpr Chip tpu(std::string_view name, int cores, int64_t vmem_bytes, double bytes_per_s, double flops) {
  return {name, 0, cores, 0, vmem_bytes, bytes_per_s, flops / 6, flops, flops, {}, TpuLimits{vmem_bytes, 8, 128}};
}

constexpr std::array kChips{
    Chip{"t4", 75, 40, 64 * kKiB, 4 * kMiB, 0.32e12, 8.1e12, 8.1e12, 65e12},
    Chip{"a100", 80, 108, 163 * kKiB, 40 * kMiB, 2.04e12, 19.5e12, 156e12, 312e12},
    Chip{"a10", 86, 72, 99 * kKiB, 6 * kMiB, 0.6e12, 31.2e12, 62.5e12, 125e12},
    Chip{"l40s", 89, 142, 99 * kKiB, 96 * kMiB, 0.864e12, 91.6e12, 183e12, 362e12},
    Chip{"h100", 90, 132, 227 * kKiB, 50 * kMiB, 3.35e12, 67e12, 495e12, 989e12},
    Chip{"h200", 90, 132, 227 * kKiB, 60 * kMiB, 4.8e12, 67e12, 495e12, 989e12},
    Chip{"b200", 100, 148, 227 * kKiB, 126 * kMiB, 8e12, 75e12, 1125e12, 2250e12},
    Chip{"rtx5090", 120, 170, 99 * kKiB, 96 * kMiB, 1.79e12, 105e12, 105e12, 210e12},
    tpu("v4", 2, 16 * kMiB, 1.23e12, 275e12),
    tpu("v5e", 1, 128 * kMiB, 0.82e12, 197e12),
    tpu("v5p", 2, 64 * kMiB, 2.46e12, 459e12),
    tpu("v6e", 1, 128 * kMiB, 1.64e12, 920e12),
    ascend("910b1", "Ascend910B1", 24),
    ascend("910b2", "Ascend910B2", 24),
    ascend("910b2c", "Ascend910B2C", 24),
    ascend("910b3", "Ascend910B3", 20),
    ascend("910b4", "Ascend910B4", 20),
    ascend("910_9362", "Ascend910_9362", 20),
    ascend("910_9372", "Ascend910_9372", 20),
    ascend("910_9381", "Ascend910_9381", 24),
    ascend("910_9382", "Ascend910_9382", 24),
    ascend("910_9391", "Ascend910_9391", 24),
    ascend("910_9392", "Ascend910_9392", 24),
    ascend("950pr_9579", "Ascend950PR_9579", 28),
    ascend("950pr_9589", "Ascend950PR_9589", 32),
    ascend("950pr_9599", "Ascend950PR_9599", 36),
};

bool same_word(std::string_view a, std::string_view b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

bool runs_on(Target target, const Chip& chip) {
  if (target == Target::Ascend) return chip.npu.has_value();
  if (target == Target::Pallas) return !chip.npu;
  return target == Target::Fastest || chip.is_gpu();
}

std::string chips_for(Target target) {
  std::string names;
  for (const Chip& chip : kChips) {
    if (runs_on(target, chip)) names += fmt::format("{}{}", names.empty() ? "" : ", ", chip.name);
  }
  return names;
}

}  // namespace

std::span<const Chip> chips() { return kChips; }

const Chip& chip_named(std::string_view name) {
  for (const std::string_view prefix : {"tpu-", "tpu_", "tpu ", "tpu"}) {
    if (name.size() > prefix.size() && same_word(name.substr(0, prefix.size()), prefix))
      name.remove_prefix(prefix.size());
  }
  for (const Chip& chip : kChips) {
    if (same_word(chip.name, name) || (chip.npu && same_word(chip.npu->soc, name))) return chip;
  }
  throw UserError(fmt::format("unknown chip '{}'; choose one of {}", name, chips_for(Target::Fastest)));
}

const Chip& chip_like(std::string name, int capability) {
  if (capability == 0) return chip_named("h100");
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto likeness = [&](const Chip& chip) {
    return std::tuple(chip.is_gpu(), -std::abs(chip.capability - capability),
                      name.find(chip.name) != std::string::npos);
  };
  return *std::max_element(chips().begin(), chips().end(),
                           [&](const Chip& left, const Chip& right) { return likeness(left) < likeness(right); });
}

void check_runs_on(Target target, const Chip& chip) {
  if (runs_on(target, chip)) return;
  throw UserError(fmt::format("the target {} does not run on the {}; its chips are {}", name_of(target), chip.name,
                              chips_for(target)));
}

}  // namespace kw
