#include "compiler/targets/triton/triton_ops.h"

#include <array>
#include <map>

#include "base/text.h"
#include "compiler/targets/ascend/ascend_ops.h"

namespace kw {

namespace {

struct Infix {
  std::string_view sign;
  Expression::Binding binding;
};

const std::map<Op, Infix>& infix_operators() {
  static const std::map<Op, Infix> table{
      {Op::Add, {"+", Expression::Sum}},           {Op::Sub, {"-", Expression::Sum}},
      {Op::Mul, {"*", Expression::Product}},       {Op::Div, {"/", Expression::Product}},
      {Op::TruncDiv, {"//", Expression::Product}}, {Op::Fmod, {"%", Expression::Product}},
      {Op::And, {"&", Expression::BitAnd}},        {Op::Or, {"|", Expression::BitOr}},
      {Op::Xor, {"^", Expression::BitXor}},        {Op::ShiftLeft, {"<<", Expression::Shift}},
      {Op::ShiftRight, {">>", Expression::Shift}}, {Op::Eq, {"==", Expression::Comparison}},
      {Op::Ne, {"!=", Expression::Comparison}},    {Op::Lt, {"<", Expression::Comparison}},
      {Op::Le, {"<=", Expression::Comparison}}};
  return table;
}

/// Any other operation is libdevice's function of the same name.
std::string function_for(Op op, DType dtype, TritonDialect dialect) {
  if (dialect == TritonDialect::Ascend && !ascend_function(op).empty()) return ascend_function(op);
  static const std::map<Op, std::string_view> table{
      {Op::Abs, "tl.abs"},         {Op::Floor, "tl.floor"}, {Op::Ceil, "tl.ceil"},         {Op::Exp, "tl.exp"},
      {Op::Log, "tl.log"},         {Op::Sqrt, "tl.sqrt"},   {Op::Rsqrt, "tl.rsqrt"},       {Op::Erf, "tl.erf"},
      {Op::Sigmoid, "tl.sigmoid"}, {Op::Where, "tl.where"}, {Op::Round, "libdevice.rint"}, {Op::Div, "tl.div_rn"}};
  if (op == Op::Gelu || op == Op::Mish ||
      (dtype == DType::Float32 && (op == Op::Exp || op == Op::Sigmoid || op == Op::Tanh))) {
    return std::string(name_of(op)) + (dtype == DType::Float32 ? "_f32" : "_f64");
  }
  if (op == Op::Max) return is_float(dtype) ? "nan_max" : "tl.maximum";
  if (op == Op::Min) return is_float(dtype) ? "nan_min" : "tl.minimum";
  const auto found = table.find(op);
  return found != table.end() ? std::string(found->second) : "libdevice." + std::string(name_of(op));
}

struct DeviceFunction {
  std::string_view name;
  std::string_view rest;
};

constexpr std::array<DeviceFunction, 11> kDeviceFunctions{{
    {"await_last_kernel", R"(():
    """A kernel starts while the one before it ends. Until here it reads only weights; from here the next may start."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
)"},
    {"nan_max", "(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)\n"},
    {"nan_min", "(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)\n"},
    {"times", "(a, b):\n    return a * b\n"},
    {"exp_f32", R"((x):
    """Two instructions; results below the normal range are zero."""
    return tl.exp2(x * 1.4426950408889634)
)"},
    {"sigmoid_f32", R"((x):
    return libdevice.fast_dividef(1.0, 1.0 + tl.exp2(x * -1.4426950408889634))
)"},
    {"tanh_f32", R"((x):
    """With no branch: a polynomial near zero, where the exponential form would cancel."""
    s = x * x
    near = x + x * s * (((1.5640179e-02 * s - 5.2230928e-02) * s + 0.13313517) * s - 0.33332622)
    return tl.where(s < 0.36, near, 1.0 - libdevice.fast_dividef(2.0, tl.exp2(x * 2.8853900817779268) + 1.0))
)"},
    {"gelu_f32", R"((x):
    """x * P(Z < x) for a normal Z. The polynomial is log2 P(Z > |x|), fitted to within 2e-8 of the probability."""
    t = tl.abs(x)
    p = ((-2.357492e-06 * t + 3.3898395e-05) * t - 1.6142036e-04) * t - 1.9326093e-04
    p = ((((p * t + 7.1317847e-03) * t - 5.253927e-02) * t - 0.45919567) * t - 1.1511064) * t - 1.0
    tail = tl.exp2(p)
    return x * tl.where(x < 0.0, tail, 1.0 - tail)
)"},
    {"mish_f32", R"((x):
    """x * tanh(log(1 + exp(x))), with one exponential."""
    e = tl.exp2(tl.minimum(x, 20.0) * 1.4426950408889634)
    n = e * (e + 2.0)
    return x * libdevice.fast_dividef(n, n + 2.0)
)"},
    {"gelu_f64", "(x):\n    return x * libdevice.normcdf(x)\n"},
    {"mish_f64", "(x):\n    return x * libdevice.tanh(libdevice.log1p(tl.exp(x)))\n"},
}};

}  // namespace

std::string triton_type(DType dtype) {
  if (dtype == DType::Float8) return "tl.float8e4nv";
  return dtype == DType::Bool ? "tl.int1" : "tl." + std::string(name_of(dtype));
}

Expression triton_operation(Op op, DType dtype, const std::vector<Expression>& operands, bool divides_exactly,
                            TritonDialect dialect) {
  if (dtype == DType::Bool && (op == Op::Add || op == Op::Max)) op = Op::Or;
  if (dtype == DType::Bool && (op == Op::Mul || op == Op::Min)) op = Op::And;
  if (op == Op::Neg && is_float(dtype))
    return {operands[0].at_least(Expression::Product) + " * -1.0", Expression::Product};
  if (op == Op::Neg || op == Op::Not)
    return {(op == Op::Neg ? "-" : "~") + operands[0].at_least(Expression::Atom), Expression::Unary};
  const bool is_call =
      (op == Op::Fmod && is_float(dtype)) || (op == Op::Div && divides_exactly && dtype == DType::Float32);
  if (const auto infix = infix_operators().find(op); infix != infix_operators().end() && !is_call) {
    const auto [sign, binding] = infix->second;
    const int left = binding == Expression::Comparison ? binding + 1 : binding;
    return {operands[0].at_least(left) + " " + std::string(sign) + " " + operands[1].at_least(binding + 1), binding};
  }
  return {function_for(op, dtype, dialect) + "(" + join(operands, ", ", [](const Expression& it) { return it.text; }) +
          ")"};
}

std::string triton_imports(const std::string& code) {
  std::string text = "import torch\n";
  if (code.find("@triton.jit") != std::string::npos) text += "import triton\nimport triton.language as tl\n";
  if (code.find("libdevice.") != std::string::npos) text += "from triton.language.extra import libdevice\n";
  return text;
}

std::string triton_functions(const std::string& code) {
  std::string text;
  for (const auto& [name, rest] : kDeviceFunctions) {
    if (code.find(name) != std::string::npos) text += "\n\n@triton.jit\ndef " + std::string(name) + std::string(rest);
  }
  return text + ascend_functions(code);
}

}  // namespace kw
