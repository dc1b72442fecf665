#pragma once

#include "compiler/space/space.h"

namespace kw {

/// The most elements that one program keeps in registers across several passes.
inline constexpr int64_t kLargestHeldRow = 32768;
/// The longest side of a contraction's tile.
inline constexpr int64_t kLongestTileSide = 256;
/// Work this small costs less than another launch.
inline constexpr double kTrivialWork = 1 << 17;
inline constexpr double kMostRecomputation = 1.3;
/// Elements that a load needs side by side to use whole sectors of memory.
inline constexpr int64_t kNarrowestLoad = 8;

/// How often the kernel evaluates a node, at generous sizes: once for each point that it depends on, in each program
/// that needs it.
double evaluations(const Space& space, NodeId node, bool across_programs);

/// The programs that a kernel could be spread over, if each took one position of the axes that it need not loop over.
int64_t independent_points(const Space& space);

}  // namespace kw
