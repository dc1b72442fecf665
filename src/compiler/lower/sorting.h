#pragma once

#include <optional>

#include "compiler/ir/value.h"

// Sorts of long rows. Each element becomes an integer key that has its order, and Sort nodes find the largest keys.

namespace kw {

/// The positions of the first `count` elements of a stable sort along the last axis, as Int64. NaN is the largest.
/// Nothing if an element and its position do not fit 64 bits together.
std::optional<Value> sorted_positions(Value x, bool descending, int64_t count);

/// The positions of the `count` largest floats along an axis, as above, by one arg-max for each. For a few of a short
/// row.
Value leading_positions(Value x, int axis, int64_t count);

/// Those elements of a float tensor, from keys that hold no position and so are half as long.
Value sorted_values(Value x, bool descending, int64_t count);

}  // namespace kw
