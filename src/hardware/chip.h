#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "hardware/target.h"

namespace kw {

/// What only an Ascend NPU has. Each core's buffers are planned when a kernel is compiled.
struct NpuLimits {
  std::string_view soc;  ///< the makers' name, which their compiler and runtime use
  int cube_cores;
  int64_t unified_buffer_bytes;  ///< holds all that a vector core works on
  int64_t l1_bytes;              ///< holds a dot's operands
  int64_t l0c_bytes;             ///< holds a dot's result
  int64_t most_programs;         ///< in a whole grid
  int64_t vector_row_bytes;      ///< a tile's last axis is padded to a multiple of this
  int64_t cube_row_bytes;        ///< rows that are a multiple of this move at full speed in a kernel with a dot
  bool has_float64;
};

/// What only a TPU has.
struct TpuLimits {
  int64_t vmem_bytes;
  int64_t sublanes;  ///< a block's last two sizes are multiples of these two, or the array's own
  int64_t lanes;
};

/// What the cost model and the judge know about one accelerator. Rates are dense peaks.
struct Chip {
  std::string_view name;
  int capability;  ///< CUDA compute capability times ten; 0 for any but a GPU
  int cores;       ///< streaming multiprocessors, an NPU's vector cores, or a TPU's TensorCores
  int64_t shared_bytes_per_block;
  int64_t l2_bytes;
  double memory_bytes_per_s;
  double float32_flops;
  double tf32_flops;
  double half_flops;
  std::optional<NpuLimits> npu;
  std::optional<TpuLimits> tpu;

  /// The data centre's GPUs run float64 at half the rate of float32, and the others at a 32nd or less.
  bool has_fast_float64() const { return capability == 80 || capability == 90 || capability == 100; }
  bool is_gpu() const { return !npu && !tpu; }
};

std::span<const Chip> chips();

/// In either case, and an NPU also by the makers' name. Throws a UserError that lists the known names.
const Chip& chip_named(std::string_view name);

/// The known GPU that is most like one of this name, as its driver gives it, and compute capability.
/// Capability 0 means that there is no GPU, and gives the H100.
const Chip& chip_like(std::string name, int capability);

/// Throws a UserError, which names the chips that would do, unless kernels in `target` run on `chip`.
void check_runs_on(Target target, const Chip& chip);

}  // namespace kw
