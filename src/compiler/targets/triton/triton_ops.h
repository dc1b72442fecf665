#pragma once

#include <string>
#include <vector>

#include "compiler/ir/graph.h"

namespace kw {

/// Python source, and how tightly its outermost operator binds.
struct Expression {
  enum Binding { Comparison, BitOr, BitXor, BitAnd, Shift, Sum, Product, Unary, Atom };

  std::string text;
  Binding binding = Atom;

  /// In parentheses unless it binds at least this tightly.
  std::string at_least(int needed) const { return binding >= needed ? text : "(" + text + ")"; }
};

/// Triton-Ascend has the same core language as Triton for GPUs, and another library.
enum class TritonDialect { Gpu, Ascend };

std::string triton_type(DType dtype);

/// `op` on operands of `dtype`; not for casts. Division is correctly rounded if `divides_exactly`, else within 2 ulp.
Expression triton_operation(Op op, DType dtype, const std::vector<Expression>& operands, bool divides_exactly,
                            TritonDialect dialect);

/// The imports and device functions that `code` needs.
std::string triton_imports(const std::string& code);
std::string triton_functions(const std::string& code);

}  // namespace kw
