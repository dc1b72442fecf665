#include <cmath>
#include <numbers>

#include "compiler/lower/families.h"

namespace kw {

namespace {

Value sigmoid(Value x) { return map(Op::Sigmoid, x); }

Value times(Value x, double factor) { return factor == 1 ? x : x * factor; }

Value hard_sigmoid(Value x) { return clamp(x * (1.0 / 6) + 0.5, 0, 1); }

Value elu(Value x, double alpha, double scale, double input_scale) {
  return where(less(0, x), times(x, scale), times(map(Op::Expm1, times(x, input_scale)), alpha * scale));
}

Value gelu(Value x, const Call& call) {
  if (call.text("approximate") != "tanh") return map(Op::Gelu, x);
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  const double slope = 2 * std::sqrt(2 / std::numbers::pi);
  return x * sigmoid(x * (x * x * (0.044715 * slope) + slope));
}

Value softplus(Value x, const Call& call) {
  const double beta = call.real("beta");
  const Value scaled = times(x, beta);
  return where(less(call.real("threshold"), scaled), x, times(map(Op::Log1p, map(Op::Exp, scaled)), 1 / beta));
}

Value leaky_relu(Value x, const Call& call) {
  const double slope = call.real("negative_slope");
  return slope > 0 && slope <= 1 ? map(Op::Max, x, x * slope) : where(less(0, x), x, x * slope);
}

Value prelu(Value x, const Call& call) {
  const Value weight = call.operand("weight");
  return where(less(0, x), x, x * (x.rank() < 2 ? weight.reshaped({}) : per_channel(weight, x.rank())));
}

Value glu(Value x, const Call& call) {
  const int axis = call.axis("dim", x.rank());
  const Extent half = call.shape()[axis];
  return x.sliced(axis, 0, half) * sigmoid(x.sliced(axis, half, half));
}

Value logit(Value x, const Call& call) {
  const double eps = call.real("eps", -1);
  const Value p = eps < 0 ? x : where(less(x, eps), eps, map(Op::Min, x, 1 - eps));
  return map(Op::Log, p / (1 - p));
}

}  // namespace

Value log_sigmoid(Value x) { return map(Op::Min, x, 0) - map(Op::Log1p, map(Op::Exp, -map(Op::Abs, x))); }

void add_activations(Lowerings& table) {
  const auto plain = [&](std::string_view names, Value (*of)(Value)) {
    table.add(names, [of](const Call& call) { return Results{of(call.operand())}; });
  };
  plain("relu", [](Value x) { return map(Op::Max, x, 0); });
  plain("relu6", [](Value x) { return clamp(x, 0, 6); });
  plain("sigmoid", sigmoid);
  plain("silu", [](Value x) { return x * sigmoid(x); });
  plain("mish", [](Value x) { return map(Op::Mish, x); });
  plain("hardsigmoid", hard_sigmoid);
  plain("hardswish", [](Value x) { return x * hard_sigmoid(x); });
  plain("log_sigmoid", log_sigmoid);
  plain("selu", [](Value x) { return elu(x, 1.6732632423543772, 1.0507009873554805, 1); });

  const auto with_settings = [&](std::string_view names, Value (*of)(Value, const Call&)) {
    table.add(names, [of](const Call& call) { return Results{of(call.operand(), call)}; });
  };
  with_settings("gelu", gelu);
  with_settings("softplus", softplus);
  with_settings("leaky_relu", leaky_relu);
  with_settings("prelu", prelu);
  with_settings("glu", glu);
  with_settings("logit", logit);
  with_settings("elu", [](Value x, const Call& call) {
    return elu(x, call.real("alpha"), call.real("scale"), call.real("input_scale"));
  });
  with_settings("celu",
                [](Value x, const Call& call) { return elu(x, call.real("alpha"), 1, 1 / call.real("alpha")); });
  with_settings("hardtanh",
                [](Value x, const Call& call) { return clamp(x, call.scalar("min_val"), call.scalar("max_val")); });
  with_settings("threshold", [](Value x, const Call& call) {
    return where(at_most(x, call.scalar("threshold")), call.scalar("value"), x);
  });
  with_settings("hardshrink",
                [](Value x, const Call& call) { return where(at_most(map(Op::Abs, x), call.real("lambd")), 0, x); });
  with_settings("softshrink",
                [](Value x, const Call& call) { return x - clamp(x, -call.real("lambd"), call.real("lambd")); });

  // Capture takes the other activations' gradients apart.
  const auto with_slope = [&](std::string_view names, Value (*of)(Value)) {
    table.add(names, [of](const Call& call) { return Results{call.operand("grad_output") * of(call.operand())}; });
  };
  with_slope("silu_backward", [](Value x) { return sigmoid(x) * (x * (1 - sigmoid(x)) + 1); });
  with_slope("mish_backward", [](Value x) {
    const Value gate = map(Op::Tanh, map(Op::Log1p, map(Op::Exp, x)));
    return gate + x * sigmoid(x) * (1 - gate * gate);
  });
}

}  // namespace kw
