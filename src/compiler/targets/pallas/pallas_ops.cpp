#include "compiler/targets/pallas/pallas_ops.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "base/text.h"

namespace kw {

namespace {

/// What Pallas's Triton back end lacks, or does otherwise than JAX.
constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kFunctions{{
    {"nan_max", R"((a, b):
    """On a GPU, jnp.maximum in a kernel ignores NaN."""
    return jnp.where((a < b) | (b != b), b, a)
)"},
    {"nan_min", R"((a, b):
    """On a GPU, jnp.minimum in a kernel ignores NaN."""
    return jnp.where((b < a) | (b != b), b, a)
)"},
    {"nan_reduce", R"((reduce, x, **over):
    """On a GPU, jnp.max and jnp.min in a kernel ignore NaN."""
    return jnp.where(jnp.max((x != x).astype(jnp.int32), **over) > 0, jnp.nan, reduce(x, **over))
)"},
    {"round_down", "(x):\n    \"\"\"Towards zero.\"\"\"\n    return jnp.where(x < 0.0, jnp.ceil(x), jnp.floor(x))\n"},
    {"round_even", R"((x):
    below = jnp.floor(x)
    is_odd = jnp.floor(below * 0.5) * 2.0 != below
    return jnp.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1.0, below)
)"},
    {"erf_f32", R"((x):
    """Polynomials for erf(x) / x below 1 and for log2(1 - erf(|x|)) above it, each fitted to 1e-8."""
    s, t = x * x, jnp.minimum(jnp.abs(x), 4.0)
    p = ((8.00623479e-05 * s - 8.05358233e-04) * s + 5.19294136e-03) * s - 2.68560622e-02
    p = ((p * s + 0.112836345) * s - 0.376126298) * s + 1.12837917
    q = ((2.19604077e-04 * t - 3.76726102e-03) * t + 2.95576934e-02) * t - 0.144669156
    far = 1.0 - jnp.exp2(((q * t - 0.925363651) * t - 1.62319762) * t - 1.19640263e-03)
    return jnp.where(s >= 1.0, jnp.where(x < 0.0, -far, far), x * p)
)"},
    {"mish", "(x):\n    return x * jnp.tanh(jnp.log1p(jnp.exp(x)))\n"},
    {"rounded_add", R"((total, product):
    """Triton would move a plain addition into the matrix unit that made the product, which truncates its sums."""
    return total - product * -1.0
)"},
    {"dot_tf32", R"((a, b):
    return jnp.dot(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
)"},
    {"dot_tf32x3", R"((a, b):
    """Three TF32 products, which are as accurate as one in float32."""
    precision = lax.Precision.HIGHEST if INTERPRET else lax.DotAlgorithmPreset.TF32_TF32_F32_X3
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)
)"},
    {"store_where", R"((ref, offsets, value, mask):
    """Interpret mode writes a masked element's old value back, which could undo another element's store."""
    plgpu.store(ref.at[jnp.where(mask, offsets, ref.size) if INTERPRET else offsets], value, mask=mask)
)"},
}};

/// Empty for one of Python's own operators.
std::string function_for(Op op, DType dtype, bool is_for_tpu) {
  static const std::map<Op, std::string_view> on_gpu{{Op::Trunc, "round_down"},
                                                     {Op::Round, "round_even"},
                                                     {Op::Erf, "erf_f32"},
                                                     {Op::Max, "nan_max"},
                                                     {Op::Min, "nan_min"}};
  static const std::map<Op, std::string_view> anywhere{
      {Op::Trunc, "round_down"},     {Op::Erf, "lax.erf"},      {Op::Rsqrt, "lax.rsqrt"}, {Op::Mish, "mish"},
      {Op::Sigmoid, "lax.logistic"}, {Op::TruncDiv, "lax.div"}, {Op::Fmod, "lax.rem"},    {Op::Pow, "lax.pow"},
      {Op::Max, "jnp.maximum"},      {Op::Min, "jnp.minimum"},  {Op::Where, "jnp.where"}, {Op::Atan2, "lax.atan2"}};
  if (dtype == DType::Bool && (op == Op::Max || op == Op::Min)) return "";
  if (!is_for_tpu && is_float(dtype) && on_gpu.contains(op)) return std::string(on_gpu.at(op));
  if (anywhere.contains(op)) return std::string(anywhere.at(op));
  return arity(op) == 1 && op != Op::Neg && op != Op::Not ? "jnp." + std::string(name_of(op)) : "";
}

bool calls(const std::string& code, std::string_view name) {
  for (size_t at = code.find(name); at != std::string::npos; at = code.find(name, at + 1)) {
    if (at > 0 && (code[at - 1] == ' ' || code[at - 1] == '(') && code[at + name.size()] == '(') return true;
  }
  return false;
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
  const std::string function = function_for(op, from, is_for_tpu);
  const size_t first = op == Op::Where ? 1 : 0;
  bool has_array =
      std::any_of(literals.begin() + static_cast<int>(first), literals.end(), [](auto& it) { return !it; });
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!literals[i]) continue;
    const DType dtype = i < first ? DType::Bool : from;
    operands[i] = has_array && !function.starts_with("lax.") ? number(*literals[i], dtype) : typed(*literals[i], dtype);
    has_array = has_array || i >= first;
  }
  const std::string x = operands[0].at_least(Expression::Atom);
  if (op == Op::Cast && to == DType::Bool)
    return {operands[0].at_least(Expression::BitOr) + " != 0", Expression::Comparison};
  if (op == Op::Cast)
    return type(from) == type(to) ? operands[0] : Expression{fmt::format("{}.astype({})", x, type(to))};
  if (op == Op::Bitcast) return {fmt::format("lax.bitcast_convert_type({}, {})", operands[0].text, type(to))};
  if (function.empty()) return triton_operation(op, from, operands, false, TritonDialect::Gpu);
  return {function + "(" + join(operands, ", ", [](const Expression& it) { return it.text; }) + ")"};
}

Identifiers pallas_identifiers() {
  Identifiers identifiers;
  for (const char* name : {"jax", "jnp", "lax", "pl", "plgpu", "pltpu", "map", "carried", "INTERPRET"}) {
    identifiers.reserve(name);
  }
  for (const auto& [name, rest] : kFunctions) identifiers.reserve(std::string(name));
  return identifiers;
}

std::string pallas_imports(const std::string& code, const PallasDialect& dialect) {
  std::string text = "import jax\nimport jax.numpy as jnp\n";
  if (code.find("lax.") != std::string::npos) text += "from jax import lax\n";
  if (code.find("pl.pallas_call") != std::string::npos) {
    text += "from jax.experimental import pallas as pl\nfrom jax.experimental.pallas import ";
    text += dialect.is_for_tpu ? "tpu as pltpu\n" : "triton as plgpu\n";
  }
  return text;
}

std::string pallas_settings(const std::string& code, const PallasDialect& dialect) {
  const bool has_kernels = code.find("pl.pallas_call") != std::string::npos;
  return std::string(has_kernels ? "\nINTERPRET = False  # True runs the kernels on any device, slowly\n" : "") +
         (dialect.has_64_bits ? "jax.config.update(\"jax_enable_x64\", True)\n" : "");
}

std::string pallas_functions(const std::string& code) {
  std::string text;
  for (const auto& [name, rest] : kFunctions) {
    if (calls(code, name)) text += fmt::format("\n\ndef {}{}", name, rest);
  }
  return text;
}

}  // namespace kw
