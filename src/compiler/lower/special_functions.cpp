#include <cmath>
#include <limits>
#include <numbers>

#include "compiler/lower/families.h"

namespace kw {

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// Past this, 1 is lost beside a square, even in float64.
constexpr double kLarge = 0x1p28;

Value log_of_double(Value x) { return map(Op::Log, x) + std::numbers::ln2; }

Value hypotenuse(Value a, Value b) {
  const Value x = map(Op::Abs, a);
  const Value y = map(Op::Abs, b);
  const Value longer = map(Op::Max, x, y);
  const Value ratio = where(equal(longer, 0), 0, map(Op::Min, x, y) / longer);
  return where(equal(x, kInfinity) | equal(y, kInfinity), kInfinity, longer * map(Op::Sqrt, 1 + ratio * ratio));
}

Value bits_of(Value x) { return x.bits_as(x.dtype() == DType::Float64 ? DType::Int64 : DType::Int32); }

Value with_sign_of(Value x, Value sign) {
  const Value size = bits_of(x);
  const int64_t all_but_sign = std::get<int64_t>(identity_of(Reducer::Min, size.dtype()));
  const Value bits = map(Op::And, size, all_but_sign) | map(Op::And, bits_of(sign), ~all_but_sign);
  return bits.bits_as(x.dtype());
}

/// A float32 quotient on a GPU may be off in its last bit, and then `round(x, decimals=1) == 0.3` would never hold.
Value exact_quotient(Value x, double divisor) {
  return x.dtype() == DType::Float64 ? x / divisor : (x.to(DType::Float64) * (1 / divisor)).to(x.dtype());
}

/// In half types PyTorch's own devices disagree.
Results lower_rounding(const Call& call) {
  constexpr int64_t kMostExactDigits = 10;
  const int64_t decimals = call.integer("decimals");
  if (!is_float(call.dtype()) || call.dtype() != compute_type(call.dtype()) || std::abs(decimals) > kMostExactDigits)
    return {};
  const double unit = std::pow(10, std::abs(decimals));
  return {decimals < 0 ? map(Op::Round, exact_quotient(call.operand(), unit)) * unit
                       : exact_quotient(map(Op::Round, call.operand() * unit), unit)};
}

}  // namespace

Value inverse_sinh(Value x) {
  const Value size = map(Op::Abs, x);
  const Value square = x * x;
  const Value result =
      where(less(kLarge, size), log_of_double(size), map(Op::Log1p, size + square / (1 + map(Op::Sqrt, 1 + square))));
  return where(less(x, 0), -result, result);
}

Value inverse_cosh(Value x) {
  return where(less(kLarge, x), log_of_double(x), map(Op::Log1p, x - 1 + map(Op::Sqrt, x - 1) * map(Op::Sqrt, x + 1)));
}

Value inverse_tanh(Value x) { return (map(Op::Log1p, x) - map(Op::Log1p, -x)) * 0.5; }

/// Past 1, where 1 - erf(x) would cancel, it is exp(-x²) / x times a polynomial in 1 / x that was fitted to 3e-7.
Value complementary_erf(Value x) {
  const Value t = 1 / x;
  Value sum = t.constant(0.08033091483);
  for (const double coefficient : {-0.4407946737, 1.031028718, -1.297602415, 0.8450834349, -0.08114713878,
                                   -0.2729732845, -0.0005445893709, 0.5642027021})
    sum = sum * t + coefficient;
  return where(less(x, 1), 1 - map(Op::Erf, x), map(Op::Exp, -(x * x)) * t * sum);
}

void add_special_functions(Lowerings& table) {
  const auto formula = [&](std::string_view names, Value (*of)(Value)) {
    table.add(names, [of](const Call& call) { return Results{of(call.operand())}; });
  };
  formula("asinh", inverse_sinh);
  formula("acosh", inverse_cosh);
  formula("atanh", inverse_tanh);
  table.add("erfc", [](const Call& call) {
    return call.dtype() == DType::Float64 ? Results{} : Results{complementary_erf(call.operand())};
  });
  table.add("hypot", [](const Call& call) { return Results{hypotenuse(call.operand(), call.operand("other"))}; });
  table.add("copysign.Tensor copysign.Scalar",
            [](const Call& call) { return Results{with_sign_of(call.operand(), call.operand("other"))}; });
  table.add("signbit", [](const Call& call) {
    const Value x = call.tensor().widened();
    return Results{less(is_float(x.dtype()) ? bits_of(x) : x.to(DType::Int64), 0)};
  });
  table.add("round.decimals", lower_rounding);
}

}  // namespace kw
