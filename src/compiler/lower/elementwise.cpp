#include <cmath>
#include <limits>
#include <numbers>

#include "compiler/ir/arithmetic.h"
#include "compiler/lower/families.h"

namespace kw {

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kLargestUnrolledPower = 8;

/// On Bool, sums and maxima are `or`, and products and minima `and`.
Value arithmetic(Op op, Value a, Value b) {
  if (a.dtype() == DType::Bool && (op == Op::Add || op == Op::Max)) return a | b;
  if (a.dtype() == DType::Bool && (op == Op::Mul || op == Op::Min)) return a & b;
  return map(op, a, b);
}

Value scaled(const Call& call, Value x, std::string_view factor) {
  return call.real(factor, 1) == 1 ? x : arithmetic(Op::Mul, x, call.operand(factor));
}

/// Like eager on a GPU, multiplies by the reciprocal of a constant.
Value divide(Value a, Value b) {
  const auto* constant = b.node().as<Fill>();
  if (constant == nullptr || a.dtype() != DType::Float32) return a / b;
  const double reciprocal = 1 / as_double(constant->value);
  const bool is_safe = std::abs(reciprocal) > 1e-30 && std::abs(reciprocal) < 1e30;
  return is_safe ? a.broadcast(broadcast_shapes(a.shape(), b.shape())) * reciprocal : a / b;
}

/// Where rounding the quotient down differs from rounding it towards zero.
Value signs_differ(Value rest, Value divisor) {
  const Fill* constant = divisor.node().as<Fill>();
  const double known = constant != nullptr ? as_double(constant->value) : 0;
  if (known > 0 && known <= as_double(highest(divisor.dtype()))) return less(rest, 0);
  return unequal(rest, 0) & map(Op::Xor, less(rest, 0), less(divisor, 0));
}

Value remainder(Value a, Value b) {
  const Value rest = map(Op::Fmod, a, b);
  return where(signs_differ(rest, b), rest + b, rest);
}

Value floor_divide(Value a, Value b) {
  const Value rest = map(Op::Fmod, a, b);
  const Value correction = signs_differ(rest, b).to(a.dtype());
  if (!is_float(a.dtype())) return map(Op::TruncDiv, a, b) - correction;
  return where(equal(b, 0), a / b, map(Op::Round, (a - rest) / b - correction));
}

Results lower_division(const Call& call) {
  const Value a = call.operand();
  const Value b = call.operand("other");
  const std::string mode = call.text("rounding_mode");
  if (mode == "floor") return {floor_divide(a, b)};
  if (mode == "trunc")
    return {is_float(a.dtype()) ? map(Op::Trunc, (a / b).to(call.dtype()).widened()) : map(Op::TruncDiv, a, b)};
  return {divide(a, b)};
}

Results lower_power(const Call& call) {
  if (call.dtype() == DType::Bool) return {};
  if (!call.is_tensor("exponent")) return {power(call.operand(), call.real("exponent"))};
  if (!is_float(call.dtype())) return {};
  return {map(Op::Pow, call.operand(), call.operand("exponent"))};
}

Results lower_clamp(const Call& call) {
  Value x = call.operand();
  if (call.has("min")) x = arithmetic(Op::Max, x, call.operand("min"));
  if (call.has("max")) x = arithmetic(Op::Min, x, call.operand("max"));
  return {x};
}

Results lower_lerp(const Call& call) {
  const Value start = call.operand();
  const Value end = call.operand("end");
  const Value weight = call.operand("weight");
  return {where(less(map(Op::Abs, weight), 0.5), start + weight * (end - start), end - (end - start) * (1 - weight))};
}

double largest_finite(DType dtype) {
  if (dtype == DType::Float16) return 65504;
  if (dtype == DType::BFloat16) return 0x1.fep127;
  return dtype == DType::Float32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
}

Results lower_nan_to_num(const Call& call) {
  const Value x = call.operand();
  if (!is_float(x.dtype())) return {x};
  const double largest = largest_finite(call.dtype());
  const Value finite = where(equal(x, kInfinity), call.real("posinf", largest),
                             where(equal(x, -kInfinity), call.real("neginf", -largest), x));
  return {where(unequal(x, x), call.real("nan"), finite)};
}

Value sign(Value x) { return x.dtype() == DType::Bool ? x : less(0, x).to(x.dtype()) - less(x, 0).to(x.dtype()); }

void add_unary(Lowerings& table) {
  for (const Op op : {Op::Neg, Op::Abs, Op::Exp, Op::Expm1, Op::Log, Op::Log1p, Op::Sqrt, Op::Rsqrt, Op::Sin, Op::Cos,
                      Op::Tan, Op::Asin, Op::Acos, Op::Atan, Op::Sinh, Op::Cosh, Op::Tanh, Op::Erf}) {
    table.add(name_of(op), [op](const Call& call) { return Results{map(op, call.operand())}; });
  }
  for (const Op op : {Op::Floor, Op::Ceil, Op::Trunc, Op::Round}) {
    table.add(name_of(op), [op](const Call& call) {
      return Results{is_float(call.dtype()) ? map(op, call.operand()) : call.tensor()};
    });
  }
  const auto formula = [&](std::string_view names, Value (*of)(Value)) {
    table.add(names, [of](const Call& call) { return Results{of(call.operand())}; });
  };
  formula("bitwise_not logical_not", [](Value x) { return map(Op::Not, x); });
  formula("_neg_view", [](Value x) { return -x; });
  formula("reciprocal", [](Value x) { return 1 / x; });
  formula("square", [](Value x) { return x * x; });
  formula("sign sgn", sign);
  formula("frac", [](Value x) { return x - map(Op::Trunc, x); });
  formula("log2", [](Value x) { return map(Op::Log, x) * std::numbers::log2e; });
  formula("log10", [](Value x) { return map(Op::Log, x) * std::numbers::log10e; });
  formula("exp2", [](Value x) { return map(Op::Pow, 2, x); });

  const auto test = [&](std::string_view names, bool of_integers, Value (*of)(Value)) {
    table.add(names, [=](const Call& call) {
      const Value x = call.tensor().widened();
      return Results{is_float(x.dtype()) ? of(x) : x.constant(int64_t{of_integers})};
    });
  };
  test("isnan", false, [](Value x) { return unequal(x, x); });
  test("isinf", false, [](Value x) { return equal(map(Op::Abs, x), kInfinity); });
  test("isfinite", true, [](Value x) { return less(map(Op::Abs, x), kInfinity); });
}

void add_binary(Lowerings& table) {
  const auto primitive = [&](std::string_view names, Op op) {
    table.add(names, [op](const Call& call) {
      return Results{arithmetic(op, call.operand(), scaled(call, call.operand("other"), "alpha"))};
    });
  };
  primitive("add.Tensor add.Scalar", Op::Add);
  primitive("sub.Tensor sub.Scalar", Op::Sub);
  primitive("mul.Tensor mul.Scalar", Op::Mul);
  primitive("maximum max.other", Op::Max);
  primitive("minimum min.other", Op::Min);
  primitive("fmod.Tensor fmod.Scalar", Op::Fmod);
  primitive("atan2", Op::Atan2);
  primitive("logical_and bitwise_and.Tensor bitwise_and.Scalar", Op::And);
  primitive("logical_or bitwise_or.Tensor bitwise_or.Scalar", Op::Or);
  primitive("logical_xor bitwise_xor.Tensor bitwise_xor.Scalar", Op::Xor);
  primitive("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar",
            Op::ShiftLeft);
  primitive("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar",
            Op::ShiftRight);

  const auto formula = [&](std::string_view names, Value (*of)(Value, Value)) {
    table.add(names, [of](const Call& call) { return Results{of(call.operand(), call.operand("other"))}; });
  };
  formula("floor_divide floor_divide.Scalar", floor_divide);
  formula("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", remainder);
  formula("xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self", xlogy);
  formula("fmax", [](Value a, Value b) { return where(less(a, b) | unequal(a, a), b, a); });
  formula("fmin", [](Value a, Value b) { return where(less(b, a) | unequal(a, a), b, a); });
  table.add("rsub.Tensor rsub.Scalar",
            [](const Call& call) { return Results{call.operand("other") - scaled(call, call.operand(), "alpha")}; });
  table.add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", lower_division);
  table.add("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", lower_power);
}

void add_comparisons(Lowerings& table) {
  const auto comparison = [&](const std::string& name, Op op, bool swapped) {
    table.add(name + ".Tensor " + name + ".Scalar", [=](const Call& call) {
      const DType common = call.promoted("self", "other");
      const DType wide = common == DType::Bool ? DType::Int32 : compute_type(common);
      const Value a = call.operand("self", common).to(wide);
      const Value b = call.operand("other", common).to(wide);
      return Results{swapped ? map(op, b, a) : map(op, a, b)};
    });
  };
  comparison("eq", Op::Eq, false);
  comparison("ne", Op::Ne, false);
  comparison("lt", Op::Lt, false);
  comparison("le", Op::Le, false);
  comparison("gt", Op::Lt, true);
  comparison("ge", Op::Le, true);
}

}  // namespace

Value power(Value base, double exponent) {
  if (exponent == 0.5) return map(Op::Sqrt, base);
  if (exponent == -0.5) return map(Op::Rsqrt, base);
  const bool is_small = exponent == std::trunc(exponent) && exponent >= -2 && exponent <= kLargestUnrolledPower;
  if (!is_small && is_float(base.dtype())) return map(Op::Pow, base, exponent);
  if (exponent < 0) return 1 / power(base, -exponent);
  if (exponent == 0) return base.constant(int64_t{1}).broadcast(base.shape());
  if (exponent == 1) return base;
  const Value root = power(base, std::floor(exponent / 2));
  return std::fmod(exponent, 2) == 0 ? root * root : root * root * base;
}

Value xlogy(Value x, Value y) { return where(equal(x, 0) & equal(y, y), 0, x * map(Op::Log, y)); }

void add_elementwise(Lowerings& table) {
  add_unary(table);
  add_binary(table);
  add_comparisons(table);
  table.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", lower_clamp);
  table.add("lerp.Scalar lerp.Tensor", lower_lerp);
  table.add("nan_to_num", lower_nan_to_num);
  table.add("where.self where.Scalar where.ScalarSelf where.ScalarOther", [](const Call& call) {
    return Results{where(call.operand("condition", DType::Bool), call.operand("self", call.dtype()),
                         call.operand("other", call.dtype()))};
  });
  table.add("masked_fill.Scalar masked_fill.Tensor", [](const Call& call) {
    return Results{where(call.operand("mask", DType::Bool), call.operand("value", call.dtype()), call.tensor())};
  });
  table.add("addcmul", [](const Call& call) {
    return Results{call.operand() + scaled(call, call.operand("tensor1"), "value") * call.operand("tensor2")};
  });
  table.add("addcdiv", [](const Call& call) {
    return Results{call.operand() + scaled(call, call.operand("tensor1"), "value") / call.operand("tensor2")};
  });
}

}  // namespace kw
