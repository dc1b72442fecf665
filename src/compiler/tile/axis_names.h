#pragma once

#include <string>

#include "compiler/space/space.h"

namespace kw {

/// A name for each axis of a space, for whoever reads the kernel: an image's n, c, d, h and w, a matrix's row and
/// column, a convolution's taps, a pool's window.
std::vector<std::string> axis_names(const Graph& graph, const Space& space);

}  // namespace kw
