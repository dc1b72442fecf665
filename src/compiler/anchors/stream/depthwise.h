#pragma once

#include <optional>

#include "compiler/space/space.h"

namespace kw {

/// The axis of the channels, if this instance is the sum of a depthwise convolution whose image has them last. Each
/// thread can then load vectors of them, and use one vector of weights for several pixels.
std::optional<int> depthwise_channels(const Graph& graph, const Space& space, int sum);

/// The offset of the image's load, if this instance reduces windows that overlap along the image's rows in memory, as a
/// depthwise convolution or a pool does with its channels first.
std::optional<Index> row_windows(const Graph& graph, const Space& space, int reduction);

}  // namespace kw
