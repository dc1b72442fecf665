#include "hardware/chip.h"

#include <fmt/core.h>

#include <array>
#include <string>

#include "base/error.h"

namespace kw {

namespace {

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = kKiB * kKiB;

constexpr std::array kChips{
    Chip{"a100", 80, 108, 163 * kKiB, 40 * kMiB, 2.04e12, 19.5e12, 156e12, 312e12},
    Chip{"l40s", 89, 142, 99 * kKiB, 96 * kMiB, 0.864e12, 91.6e12, 183e12, 362e12},
    Chip{"h100", 90, 132, 227 * kKiB, 50 * kMiB, 3.35e12, 67e12, 495e12, 989e12},
    Chip{"h200", 90, 132, 227 * kKiB, 60 * kMiB, 4.8e12, 67e12, 495e12, 989e12},
    Chip{"b200", 100, 148, 227 * kKiB, 126 * kMiB, 8e12, 75e12, 1125e12, 2250e12},
};

}  // namespace

std::span<const Chip> chips() { return kChips; }

const Chip& chip_named(std::string_view name) {
  std::string known;
  for (const Chip& chip : kChips) {
    if (chip.name == name) return chip;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", chip.name);
  }
  throw UserError(fmt::format("unknown chip '{}'; choose one of {}", name, known));
}

}  // namespace kw
