#include "compiler/targets/pallas/pallas_ops.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <map>

#include "base/text.h"
#include "compiler/host/definitions.h"

namespace kw {

namespace {

const Definitions& functions(PallasBackEnd back_end) {
  static const Definitions for_mosaic_gpu{
#include "mosaic_functions.inc"
  };
  static const Definitions table{
#include "pallas_functions.inc"
  };
  return back_end == PallasBackEnd::MosaicGpu ? for_mosaic_gpu : table;
}

/// Empty for one of Python's own operators.
std::string function_for(Op op, DType dtype, PallasBackEnd back_end) {
  static const std::map<Op, std::string_view> in_mosaic_gpu{
      {Op::Floor, "floor"}, {Op::Ceil, "ceil"}, {Op::Round, "round_even"}, {Op::Log1p, "log1p"}, {Op::Expm1, "expm1"}};
  static const std::map<Op, std::string_view> in_triton{{Op::Trunc, "round_down"},
                                                        {Op::Round, "round_even"},
                                                        {Op::Erf, "erf_f32"},
                                                        {Op::Max, "nan_max"},
                                                        {Op::Min, "nan_min"}};
  static const std::map<Op, std::string_view> anywhere{
      {Op::Trunc, "round_down"},     {Op::Erf, "lax.erf"},      {Op::Rsqrt, "lax.rsqrt"}, {Op::Mish, "mish"},
      {Op::Sigmoid, "lax.logistic"}, {Op::TruncDiv, "lax.div"}, {Op::Fmod, "lax.rem"},    {Op::Pow, "lax.pow"},
      {Op::Max, "jnp.maximum"},      {Op::Min, "jnp.minimum"},  {Op::Where, "jnp.where"}, {Op::Atan2, "lax.atan2"}};
  if (dtype == DType::Bool && (op == Op::Max || op == Op::Min)) return "";
  const auto& own = back_end == PallasBackEnd::Triton ? in_triton : in_mosaic_gpu;
  if (back_end != PallasBackEnd::Tpu && is_float(dtype) && own.contains(op)) return std::string(own.at(op));
  if (anywhere.contains(op)) return std::string(anywhere.at(op));
  return arity(op) == 1 && op != Op::Neg && op != Op::Not ? "jnp." + std::string(name_of(op)) : "";
}

/// Whether LLVM could do it, and the sums before it, in 16 bits: see `wide` in mosaic_functions.py.
bool may_be_narrowed(Op op, DType dtype, const std::vector<std::optional<Scalar>>& literals) {
  if (dtype != DType::Int32 && dtype != DType::Int64) return false;
  return op == Op::TruncDiv || op == Op::Fmod || (op == Op::ShiftRight && as_double(literals[1].value_or(1.0)) == 1);
}

}  // namespace

std::string PallasDialect::type(DType dtype) const {
  if (dtype == DType::Int64 && !has_64_bits) dtype = DType::Int32;
  return "jnp." + std::string(name_of(dtype));
}

Expression PallasDialect::number(const Scalar& value, DType dtype) const {
  if (dtype == DType::Bool) return {as_double(value) != 0 ? "True" : "False"};
  Scalar spelled = is_float(dtype) ? Scalar(as_double(value)) : value;
  if (const double* real = std::get_if<double>(&value); real != nullptr && !is_float(dtype)) {
    spelled = static_cast<int64_t>(*real);
  }
  if (dtype == DType::Int64 && !has_64_bits) {
    using Limits = std::numeric_limits<int32_t>;
    spelled = std::clamp<int64_t>(std::get<int64_t>(spelled), Limits::min(), Limits::max());
  }
  return {python_literal(spelled), as_double(spelled) < 0 ? Expression::Unary : Expression::Atom};
}

Expression PallasDialect::typed(const Scalar& value, DType dtype) const {
  return {fmt::format("{}({})", type(dtype), number(value, dtype).text)};
}

Expression PallasDialect::operation(Op op, DType from, DType to, std::vector<Expression> operands,
                                    const std::vector<std::optional<Scalar>>& literals) const {
  const std::string function = function_for(op, from, back_end);
  const size_t first = op == Op::Where ? 1 : 0;
  bool has_array =
      std::any_of(literals.begin() + static_cast<int>(first), literals.end(), [](auto& it) { return !it; });
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!literals[i]) continue;
    const DType dtype = i < first ? DType::Bool : from;
    operands[i] = has_array && !function.starts_with("lax.") ? number(*literals[i], dtype) : typed(*literals[i], dtype);
    has_array = has_array || i >= first;
  }
  if (back_end == PallasBackEnd::MosaicGpu && may_be_narrowed(op, from, literals))
    operands[0] = {"wide(" + operands[0].text + ")"};
  const std::string x = operands[0].at_least(Expression::Atom);
  if (op == Op::Cast && to == DType::Bool)
    return {operands[0].at_least(Expression::BitOr) + " != 0", Expression::Comparison};
  if (op == Op::Cast)
    return type(from) == type(to) ? operands[0] : Expression{fmt::format("{}.astype({})", x, type(to))};
  if (op == Op::Bitcast) return {fmt::format("lax.bitcast_convert_type({}, {})", operands[0].text, type(to))};
  if (function.empty()) return triton_operation(op, from, operands, false, TritonDialect::Gpu);
  return {function + "(" + join(operands, ", ", [](const Expression& it) { return it.text; }) + ")"};
}

Identifiers pallas_identifiers(PallasBackEnd back_end) {
  Identifiers identifiers;
  for (const char* name : {"jax", "jnp", "lax", "pl", "plgpu", "pltpu", "map", "carried", "INTERPRET"}) {
    identifiers.reserve(name);
  }
  for (const Definition& function : functions(back_end)) identifiers.reserve(function.name);
  return identifiers;
}

std::string pallas_imports(const std::string& code, const PallasDialect& dialect) {
  std::string text = "import jax\nimport jax.numpy as jnp\n";
  if (code.find("lax.") != std::string::npos) text += "from jax import lax\n";
  if (dialect.back_end == PallasBackEnd::MosaicGpu)
    return text + definitions_in(code, functions(dialect.back_end)).imports;
  if (code.find("pl.pallas_call") != std::string::npos) {
    text += "from jax.experimental import pallas as pl\nfrom jax.experimental.pallas import ";
    text += dialect.back_end == PallasBackEnd::Tpu ? "tpu as pltpu\n" : "triton as plgpu\n";
  }
  return text;
}

std::string pallas_settings(const std::string& code, const PallasDialect& dialect) {
  const bool has_kernels = code.find("pl.pallas_call") != std::string::npos;
  return std::string(has_kernels ? "\nINTERPRET = False  # True runs the kernels on any device, slowly\n" : "") +
         (dialect.has_64_bits ? "jax.config.update(\"jax_enable_x64\", True)\n" : "");
}

std::string pallas_functions(const std::string& code, const PallasDialect& dialect) {
  return definitions_in(code, functions(dialect.back_end)).definitions;
}

}  // namespace kw
