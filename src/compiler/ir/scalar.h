#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

namespace kw {

/// A literal. Bools and integers are int64_t.
using Scalar = std::variant<int64_t, double>;

double as_double(const Scalar& value);

/// Elementwise operations, with PyTorch's meaning. Operands share one dtype, which is also the result's, except that
/// comparisons give Bool, Where's first operand is Bool, and Cast and Bitcast give the node's dtype.
enum class Op {
  // One operand.
  Cast,     ///< rounds to the new dtype, even inside a fused kernel; to Bool it is `!= 0`
  Bitcast,  ///< between dtypes of one size
  Neg,
  Abs,
  Not,  ///< logical on Bool, bitwise on integers
  Floor,
  Ceil,
  Trunc,
  Round,  ///< ties to even
  Exp,
  Expm1,
  Log,
  Log1p,
  Sqrt,
  Rsqrt,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Tanh,
  Erf,
  Sigmoid,
  Gelu,  ///< the exact one, x * (1 + erf(x / sqrt 2)) / 2
  Mish,
  // Two operands.
  Add,
  Sub,
  Mul,
  Div,       ///< floats only
  TruncDiv,  ///< integers only, rounding towards zero
  Fmod,      ///< the result has the dividend's sign, for floats and integers
  Pow,
  Atan2,  ///< floats only
  Max,
  Min,  ///< NaN wins
  And,
  Or,
  Xor,
  ShiftLeft,
  ShiftRight,
  Within,  ///< (position, extent), Int64: the position. It is an error if that is negative or not below the extent.
  Eq,
  Ne,
  Lt,
  Le,
  // Three operands.
  Where,
};

/// In lower case: "add", "shift_left".
std::string_view name_of(Op op);
int arity(Op op);
bool is_comparison(Op op);

/// For printers of the IR.
std::string to_string(const Scalar& value);

}  // namespace kw
