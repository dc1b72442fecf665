#pragma once

#include <span>

#include "compiler/ir/dtype.h"
#include "compiler/ir/scalar.h"

namespace kw {

/// `value` as a tensor of this dtype would hold it: rounded, truncated or wrapped.
Scalar convert(const Scalar& value, DType dtype);

/// The meaning of `op` on one element, for constant folding and the evaluator. `from` is the last operand's dtype.
Scalar apply(Op op, std::span<const Scalar> operands, DType from, DType to);

/// What Max starts from: minus infinity, the smallest integer, or false.
Scalar lowest(DType dtype);
/// What Min starts from.
Scalar highest(DType dtype);

}  // namespace kw
