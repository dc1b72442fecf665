#include "compiler/targets/cuda/cuda_ops.h"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "compiler/host/python.h"

namespace kw {

namespace {

/// With {0}, {1} and {2} for the operands. Any other operation is the C function of its name.
std::string pattern_of(Op op, DType dtype, bool divides_exactly) {
  static const std::map<Op, std::string_view> in_float{
      {Op::Exp, "fast_exp({0})"},         {Op::Tanh, "fast_tanh({0})"},
      {Op::Sigmoid, "fast_sigmoid({0})"}, {Op::Gelu, "fast_gelu({0})"},
      {Op::Mish, "fast_mish({0})"},       {Op::Max, "nan_max({0}, {1})"},
      {Op::Min, "nan_min({0}, {1})"},     {Op::Rsqrt, "rsqrtf({0})"},
      {Op::Sub, "__fsub_rn({0}, {1})"}};  // never fused with a product, which must round as it does elsewhere
  static const std::map<Op, std::string_view> in_any{{Op::Neg, "-({0})"},
                                                     {Op::Not, "~{0}"},
                                                     {Op::Round, "rint({0})"},
                                                     {Op::Sigmoid, "1 / (1 + exp(-({0})))"},
                                                     {Op::Gelu, "{0} * normcdf({0})"},
                                                     {Op::Mish, "{0} * tanh(log1p(exp({0})))"},
                                                     {Op::Add, "{0} + {1}"},
                                                     {Op::Sub, "{0} - {1}"},
                                                     {Op::Mul, "{0} * {1}"},
                                                     {Op::Div, "{0} / {1}"},
                                                     {Op::TruncDiv, "{0} / {1}"},
                                                     {Op::Max, "{0} > {1} || {0} != {0} ? {0} : {1}"},
                                                     {Op::Min, "{0} < {1} || {0} != {0} ? {0} : {1}"},
                                                     {Op::And, "{0} & {1}"},
                                                     {Op::Or, "{0} | {1}"},
                                                     {Op::Xor, "{0} ^ {1}"},
                                                     {Op::ShiftLeft, "{0} << {1}"},
                                                     {Op::ShiftRight, "{0} >> {1}"},
                                                     {Op::Eq, "{0} == {1}"},
                                                     {Op::Ne, "{0} != {1}"},
                                                     {Op::Lt, "{0} < {1}"},
                                                     {Op::Le, "{0} <= {1}"},
                                                     {Op::Where, "{0} ? {1} : {2}"}};
  if (dtype == DType::Bool && op == Op::Not) return "!{0}";
  if (op == Op::Abs) return is_float(dtype) ? "fabs({0})" : "{0} < 0 ? -({0}) : {0}";
  if ((op == Op::Max || op == Op::Min) && !is_float(dtype))
    return op == Op::Max ? "{0} > {1} ? {0} : {1}" : "{0} < {1} ? {0} : {1}";
  if (op == Op::Fmod && !is_float(dtype)) return "{0} % {1}";
  if (compute_type(dtype) == DType::Float32) {
    if (op == Op::Div && divides_exactly) return "__fdiv_rn({0}, {1})";
    if (const auto found = in_float.find(op); found != in_float.end()) return std::string(found->second);
  }
  if (const auto found = in_any.find(op); found != in_any.end()) return std::string(found->second);
  return std::string(name_of(op)) + (arity(op) == 1 ? "({0})" : "({0}, {1})");
}

}  // namespace

std::string cuda_type(DType dtype) {
  constexpr std::array<std::string_view, 11> kNames{"bool",   "u8",   "signed char", "short", "int",   "i64",
                                                    "Float8", "Half", "BFloat16",    "float", "double"};
  return std::string(kNames.at(static_cast<size_t>(dtype)));
}

std::string cuda_literal(const Scalar& value, DType dtype) {
  const double number = as_double(value);
  if (dtype == DType::Bool) return number != 0 ? "true" : "false";
  if (!is_float(dtype)) {
    const int64_t whole =
        std::holds_alternative<int64_t>(value) ? std::get<int64_t>(value) : static_cast<int64_t>(number);
    if (whole == std::numeric_limits<int64_t>::min()) return "i64(1ull << 63)";
    if (dtype == DType::Int64) return fmt::format("{}ll", whole);
    return dtype == DType::Int32 ? std::to_string(whole) : fmt::format("({})({})", cuda_type(dtype), whole);
  }
  if (!std::isfinite(number)) {
    const std::string text = std::isnan(number) ? "not_a_number()" : (number > 0 ? "infinity()" : "-infinity()");
    return dtype == DType::Float64 ? "double(" + text + ")" : text;
  }
  if (dtype == DType::Float64) return python_literal(number);
  const std::string digits = fmt::format("{}", static_cast<float>(number));
  return digits + (digits.find_first_of(".e") == std::string::npos ? ".0f" : "f");
}

std::string cuda_operation(Op op, DType dtype, const std::vector<std::string>& operands, bool divides_exactly) {
  return fmt::format(fmt::runtime(pattern_of(op, dtype, divides_exactly)), operands[0], operands[1 % operands.size()],
                     operands.back());
}

}  // namespace kw
