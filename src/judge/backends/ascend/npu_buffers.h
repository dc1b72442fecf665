#pragma once

#include "judge/backends/ascend/npu_limits.h"

namespace kw {

/// New values for some of a kernel's extents.
using Resizing = std::map<int64_t, int64_t>;

/// The bytes of each of a core's buffers that a kernel needs at its fullest.
struct BufferUse {
  int64_t unified = 0;
  int64_t l1 = 0;
  int64_t l0c = 0;
  int64_t longest_extent = 0;    ///< before resizing, of the largest tile; 0 if no tile has more than one element
  int64_t padded_row_bytes = 0;  ///< of a loaded tile whose rows are not aligned; 0 if there is none
};

/// Tiles are held from their making to their last use, and an operation may overwrite its operand. Addresses, masks
/// and broadcasts take no room. What a loop loads or stores is held twice; with `as_if_looped`, all that moves is.
BufferUse buffer_use(const TracedLaunch& launch, const NpuLimits& limits, const Resizing& sizes, bool as_if_looped);

}  // namespace kw
