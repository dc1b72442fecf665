#pragma once

#include "compiler/fuse/kernel.h"
#include "compiler/ir/tile.h"
#include "compiler/tile/schedule.h"

namespace kw {

/// A name for each node's tensor, and for its value inside a kernel: empty for one not worth a line of its own.
struct Names {
  std::vector<std::string> tensors;
  std::vector<std::string> values;
};

struct TiledKernel {
  tile::Program program;
  /// If the root's reduction is split: the buffers that take each part's state in place of the root's results. Their
  /// first axis counts the parts, and the others are the root's.
  std::vector<tile::Buffer> partials;
};

/// Writes the tile program of one of a kernel's spaces. A Reduce with several operands merges states.
/// If `misfits` are given, the program does nothing unless one of their elements is positive.
TiledKernel tile_kernel(const Graph& graph, const Kernel& kernel, const Space& space, const Schedule& schedule,
                        const Names& names, const std::vector<tile::Buffer>& misfits, const Chip& chip);

}  // namespace kw
