#pragma once

#include <optional>

#include "compiler/ir/builder.h"

namespace kw {

/// What an integer or Bool node's values lie between, if that follows from a few nodes before it and fits 32 bits.
/// Positions that a top-k gave are known in this way, and so need no check and sort as short keys.
std::optional<Range> value_range(const Builder& builder, NodeId id);

}  // namespace kw
