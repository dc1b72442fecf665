#pragma once

#include <string>
#include <variant>

#include "compiler/space/kernel.h"
#include "compiler/targets/pallas/strided.h"
#include "hardware/chip.h"

// A TPU's kernel has no offsets and no masked loads. Its grid runs in order, and each step is handed one block of each
// array in VMEM. So it is planned from a kernel's space, as a block size for each axis.
namespace kw {

/// A load or a store of a kernel, as the array that `pallas_call` is given or gives.
struct TpuArray {
  NodeId tensor = -1;
  int instance = -1;
  bool is_result = false;
  Strided access;
  std::vector<int> order;  ///< the access's variables; where they are in another order, XLA transposes first
  /// The space's axes that make up each axis of the array: none for an axis of extent one, and several where a block
  /// is cut out of rows that are laid side by side.
  std::vector<std::vector<int>> axes;
};

struct TpuBlocks {
  FixedShape block;       ///< by axis of the space
  std::vector<int> tile;  ///< the axes of the kernel's values, at least two; -1 has extent one
  int contraction = -1;   ///< the instance
  int depth = -1;         ///< the summed axis of its dot
  std::vector<int> grid;  ///< the axes that take several blocks, the accumulated ones last
  /// Reduced or summed axes of the grid. Scratch memory keeps the totals, and the last step finishes the work.
  std::vector<int> accumulated;
  std::vector<TpuArray> arrays;
  std::vector<int> prefetched;  ///< the loads that gathers take their positions from, which index maps read
  int64_t vmem_bytes = 0;       ///< two of each block, the scratch memory, and room for values in flight
};

/// Blocks that obey the TPU's rules and fit its VMEM, or why there are none.
std::variant<TpuBlocks, std::string> tpu_blocks(const Graph& graph, const Kernel& kernel, const TpuLimits& limits);

/// "block=256x512x1024"
std::string to_string(const TpuBlocks& blocks);

}  // namespace kw
