#pragma once

#include "compiler/fuse/fusion.h"

namespace kw {

/// A network has many kernels that take less than their launch: they update a norm's running statistics, or lay out a
/// layer's weights. In a plan of many kernels, each becomes a rider of a larger one nearby that does not depend on it.
Plan with_riders(const Graph& graph, Plan plan);

}  // namespace kw
