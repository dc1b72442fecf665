#pragma once

#include <optional>

#include "compiler/space/space.h"

namespace kw {

/// The axis of the channels, if this instance is the sum of a depthwise convolution whose image has them last. Each
/// thread can then load vectors of them, and use one vector of weights for several pixels.
std::optional<int> depthwise_channels(const Graph& graph, const Space& space, int sum);

}  // namespace kw
