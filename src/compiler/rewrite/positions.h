#pragma once

#include <optional>

#include "compiler/ir/builder.h"

// Models build masks and indices from `arange`. These follow such integer and boolean work as index expressions, which
// holds at any size. They never make a node, as the work itself must stay 64 bits wide.
namespace kw {

/// The node's value over its own axes, if it follows from positions alone.
std::optional<Index> position_value(const Builder& builder, NodeId id);

/// Its one value, if it can be shown to have no other. The first position of each axis is taken apart from the rest.
std::optional<int64_t> uniform_value(const Builder& builder, NodeId id);

}  // namespace kw
