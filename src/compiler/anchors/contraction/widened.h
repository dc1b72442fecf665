#pragma once

#include "compiler/ir/tile_builder.h"
#include "compiler/space/space.h"

// Serving code often widens half-precision tensors to float32 before it multiplies them. Such an operand needs no
// splitting into parts: products of two are exact in one dot, and only a true float32 beside one is split.

namespace kw {

/// The half type that an instance's float32 values were widened from, or else its own dtype.
DType held_type(const Graph& graph, const Space& space, int instance);

/// What to give a dot for each operand of a float32 product: the same half type twice, bfloat16 beside float32, or
/// float32 twice.
std::array<DType, 2> factor_types(const Graph& graph, const Space& space, int lhs, int rhs);

/// The product of a bfloat16 and a float32 tile, in either order. The wide one is taken as a sum of three bfloat16
/// parts.
tile::Value mixed_dot(tile::Builder& builder, tile::Value a, tile::Value b);

}  // namespace kw
