#pragma once

#include "compiler/target_machine.h"
#include "compiler/tiler/tiler.h"

namespace kw {

/// The program that merges the partial states of the reduction that ends `space`. It stores the kernel's root, or if
/// the kernel has a sequel, computes and stores that. With `misfits`, it runs only if one of them says so.
tile::Program merging(const Graph& graph, const Kernel& kernel, const Space& space,
                      const std::vector<tile::Buffer>& partials, const Names& names,
                      const std::vector<tile::Buffer>& misfits, const TargetMachine& target);

}  // namespace kw
