#include "compiler/targets/triton/triton_ops.h"

#include <map>

#include "base/text.h"
#include "compiler/host/definitions.h"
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

const Definitions& device_functions() {
  static const Definitions table{
#include "triton_functions.inc"
  };
  return table;
}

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
  return definitions_in(code, device_functions()).definitions + ascend_functions(code);
}

}  // namespace kw
