#pragma once

#include "compiler/tile/evaluator.h"
#include "compiler/tile/schedule.h"

namespace kw {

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
