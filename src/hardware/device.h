#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "hardware/chip.h"

namespace kw {

/// A GPU as its driver describes it.
struct Gpu {
  std::string name;
  int capability = 0;
  int cores = 0;
  int64_t shared_bytes_per_block = 0;
  int64_t l2_bytes = 0;
  double memory_bytes_per_s = 0;
};

/// The table's entry if it is that very GPU. Any other keeps its own limits, and takes only the rates of one core from
/// the entry that is most like it. The result lasts as long as the process.
const Chip& chip_of(const Gpu& gpu);

/// The entry with the cores and buffers of the NPU that the makers' runtime calls `soc`. Throws a UserError if its
/// series is unknown.
const Chip& chip_of_npu(std::string_view soc);

}  // namespace kw
