#pragma once

#include "compiler/space/kernel.h"
#include "compiler/space/sides.h"

/// What the templates for contractions ask of a space's axes.
namespace kw::sm90 {

/// Templates count in 32 bits.
inline constexpr int64_t kLargestIndex = int64_t{1} << 30;

bool is_affine(const Index& index);
Index offset_of(const Graph& graph, const Instance& load);
/// Its value where all variables are zero.
Index start_of(const Index& offset);

/// Those that move `ordered_by` furthest come first.
std::vector<int> axes_on(const Sides& sides, Side side, const Index& ordered_by);
/// How far `offset` moves for each position of `axes` in row-major order; 0 if not always equally far, or backwards.
Extent stride_along(const Space& space, const Index& offset, const std::vector<int>& axes, Extent if_none);
/// Whether the last of these axes is contiguous in the kernel's result, in even runs.
bool stores_pairs(const Graph& graph, const Kernel& kernel, const std::vector<int>& axes);

/// Roughly what it takes to finish one result of the space's first contraction.
double finishing_instructions(const Graph& graph, const Space& space);

/// The axes that the space's reductions run along, sorted: none if it has none, and nothing unless all have the same.
std::optional<std::vector<int>> reduced_axes(const Graph& graph, const Space& space);
/// Whether the root is the space's one reduction, whose parts a second launch can merge.
bool may_reduce_in_parts(const Graph& graph, const Space& space);

}  // namespace kw::sm90
