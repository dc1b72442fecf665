#pragma once

#include "compiler/ir/builder.h"

namespace kw {

/// A contraction that runs on half-precision tensor cores, from operands that an earlier kernel lays out with the
/// innermost summed axis last.
///
/// A float32 operand is scaled by a power of two for each row (each image, for a convolution's input) and rounded to
/// float16, which has TF32's significand. For float32 accuracy a second float16 holds what the rounding lost. float16
/// has a narrow range, so packing also counts the values that do not fit it, and the result is Guarded: where an
/// operand is not finite, too much of a row underflows or a row is mostly zeros, the contraction runs again from the
/// original operands. `exact` is the contraction that runs then.
NodeId packed_contraction(Builder& builder, const Node& contraction, const Node& exact);

/// A float32 contraction from operands that are laid out likewise, but stay float32 and so need no guard. For TF32, an
/// operand that is copied anyway is rounded on the way; `rounds_lhs` has the left one copied in any case.
Node arranged_contraction(Builder& builder, const Node& contraction, bool rounds_lhs);

/// `fast`, a Contract with absent taps, and where its left operand is not finite, `exact`, which leaves them out.
NodeId unless_not_finite(Builder& builder, NodeId fast, const Node& exact);

/// Whether the left operand lies in memory as it would be packed.
bool has_packed_lhs(const Graph& graph, NodeId contraction);

bool is_guarded_when_packed(DType operands, Precision precision);

/// Whether the rows that share a scale have a fixed length.
bool can_pack(const Graph& graph, NodeId contraction);

}  // namespace kw
