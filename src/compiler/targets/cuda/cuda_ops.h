#pragma once

#include <string>
#include <vector>

#include "compiler/ir/dtype.h"
#include "compiler/ir/scalar.h"

/// How CUDA C++ spells types, numbers and elementwise operations.
namespace kw {

/// The type's name in the templates.
std::string cuda_type(DType dtype);

std::string cuda_literal(const Scalar& value, DType dtype);

/// `op` on operands of `dtype` that need no parentheses. It is not for casts.
std::string cuda_operation(Op op, DType dtype, const std::vector<std::string>& operands, bool divides_exactly);

}  // namespace kw
