#include <cmath>
#include <limits>
#include <numbers>

#include "compiler/lower/families.h"
#include "compiler/lower/jax.h"

namespace kw {

namespace {

Value wide(const Call& call, size_t position) { return operand_at(call, position).widened(); }

Value sign(Value x) { return where(less(0, x), x.constant(int64_t{1}), where(less(x, 0), -1, x)); }

Value quotient(Value a, Value b) {
  if (!is_float(a.dtype())) return map(Op::TruncDiv, a, b);
  int exponent = 0;
  const Fill* divisor = b.node().as<Fill>();
  const bool is_exact = divisor != nullptr && std::frexp(as_double(divisor->value), &exponent) == 0.5;
  return is_exact && std::abs(exponent) < 100 ? a * std::ldexp(1, 1 - exponent) : a / b;
}

Value rounded(Value x, const Call& call) {
  if (call.text("rounding_method") == "TO_NEAREST_EVEN") return map(Op::Round, x);
  const Value whole = map(Op::Trunc, x);
  return where(at_most(0.5, map(Op::Abs, x - whole)), whole + sign(x), whole);
}

Results lower_select(const Call& call) {
  const Value which = operand_at(call, 0);
  Value chosen = operand_at(call, 1);
  for (size_t i = 2; i < call.list("operands").size(); ++i) {
    const Value takes = which.dtype() == DType::Bool ? which : at_most(static_cast<int>(i - 1), which);
    chosen = where(takes, operand_at(call, i), chosen);
  }
  return {chosen};
}

Results lower_bitcast(const Call& call) {
  const Value x = operand_at(call, 0);
  if (byte_size(x.dtype()) != byte_size(call.dtype())) return {};
  return {x.bits_as(call.dtype())};
}

}  // namespace

void add_jax_elementwise(Primitives& table) {
  const auto unary = [&](const char* name, const std::function<Value(Value)>& of) {
    table[name] = [of](const Call& call) { return Results{of(wide(call, 0))}; };
  };
  const auto binary = [&](const char* name, const std::function<Value(Value, Value)>& of) {
    table[name] = [of](const Call& call) { return Results{of(wide(call, 0), wide(call, 1))}; };
  };
  for (const Op op :
       {Op::Neg,   Op::Abs, Op::Not, Op::Floor, Op::Ceil, Op::Exp,  Op::Expm1, Op::Log,  Op::Log1p, Op::Sqrt,
        Op::Rsqrt, Op::Sin, Op::Cos, Op::Tan,   Op::Asin, Op::Acos, Op::Atan,  Op::Sinh, Op::Cosh,  Op::Tanh}) {
    unary(std::string(name_of(op)).c_str(), [op](Value x) { return map(op, x); });
  }
  for (const Op op : {Op::Add, Op::Sub, Op::Mul, Op::Atan2, Op::Max, Op::Min, Op::And, Op::Or, Op::Xor, Op::Eq, Op::Ne,
                      Op::Lt, Op::Le}) {
    binary(std::string(name_of(op)).c_str(), [op](Value a, Value b) { return map(op, a, b); });
  }
  unary("logistic", [](Value x) { return map(Op::Sigmoid, x); });
  unary("square", [](Value x) { return x * x; });
  unary("one_minus_square", [](Value x) { return (1 + x) * (1 - x); });
  unary("sign", sign);
  unary("exp2", [](Value x) { return map(Op::Pow, 2, x); });
  unary("log2", [](Value x) { return map(Op::Log, x) * std::numbers::log2e; });
  unary("asinh", inverse_sinh);
  unary("acosh", inverse_cosh);
  unary("atanh", inverse_tanh);
  unary("is_finite", [](Value x) { return less(map(Op::Abs, x), std::numeric_limits<double>::infinity()); });
  binary("add_any", [](Value a, Value b) { return a + b; });
  binary("div", quotient);
  binary("rem", [](Value a, Value b) { return map(Op::Fmod, a, b); });
  binary("gt", [](Value a, Value b) { return less(b, a); });
  binary("ge", [](Value a, Value b) { return at_most(b, a); });
  binary("pow", [](Value a, Value b) {
    const Fill* exponent = b.node().as<Fill>();
    return exponent != nullptr ? power(a, as_double(exponent->value)) : map(Op::Pow, a, b.to(a.dtype()));
  });
  // JAX defines a shift by the whole width or more, and kernels do not.
  for (const auto& entry : {std::pair{"shift_left", Op::ShiftLeft}, {"shift_right_arithmetic", Op::ShiftRight}}) {
    table[entry.first] = [op = entry.second](const Call& call) {
      const Value by = operand_at(call, 1);
      const Fill* bits = by.node().as<Fill>();
      const bool is_plain = bits != nullptr && call.dtype() != DType::UInt8 && as_double(bits->value) >= 0 &&
                            as_double(bits->value) < 8 * byte_size(call.dtype());
      return is_plain ? Results{map(op, operand_at(call, 0), by)} : Results{};
    };
  }
  // Pallas has no erf for a GPU, and the formulas here are good only for float32.
  table["erf"] = [](const Call& call) {
    return call.dtype() == DType::Float64 ? Results{} : Results{map(Op::Erf, wide(call, 0))};
  };
  table["erfc"] = [](const Call& call) {
    return call.dtype() == DType::Float64 ? Results{} : Results{complementary_erf(wide(call, 0))};
  };
  for (const char* name : {"copy", "stop_gradient", "convert_element_type", "name", "stage"}) {
    table[name] = [](const Call& call) { return Results{operand_at(call, 0)}; };
  }
  table["literal"] = [](const Call& call) {
    return Results{Value(call.builder(), call.builder().fill(call.scalar("value"), {}, call.dtype()))};
  };
  table["integer_pow"] = [](const Call& call) {
    const int64_t exponent = call.integer("y");
    return exponent < 0 && !is_float(call.dtype()) ? Results{} : Results{power(wide(call, 0), call.real("y"))};
  };
  table["round"] = [](const Call& call) { return Results{rounded(wide(call, 0), call)}; };
  table["clamp"] = [](const Call& call) { return Results{clamp(wide(call, 1), wide(call, 0), wide(call, 2))}; };
  table["select_n"] = lower_select;
  table["bitcast_convert_type"] = lower_bitcast;
}

}  // namespace kw
