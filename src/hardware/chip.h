#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace kw {

/// What the cost model and the judge know about one accelerator. Rates are the makers' dense peaks.
struct Chip {
  std::string_view name;
  int capability;  ///< CUDA compute capability times ten
  int cores;       ///< streaming multiprocessors
  int64_t shared_bytes_per_block;
  int64_t l2_bytes;
  double memory_bytes_per_s;
  double float32_flops;
  double tf32_flops;
  double half_flops;
};

std::span<const Chip> chips();

/// Throws a UserError that lists the known names.
const Chip& chip_named(std::string_view name);

}  // namespace kw
