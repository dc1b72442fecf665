#include "compiler/ir/operations.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/error.h"

namespace kw {

namespace {

using Real = double;
using Whole = int64_t;
using enum OpInfo::Property;

// Unsigned arithmetic, so that overflow wraps.
uint64_t bits(Whole value) { return static_cast<uint64_t>(value); }
Whole wrapped(uint64_t value) { return static_cast<Whole>(value); }

Whole power(Whole base, Whole exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? power(base, exponent & 1) : 0;
  uint64_t result = 1;
  for (uint64_t square = bits(base); exponent > 0; exponent >>= 1, square *= square) {
    if ((exponent & 1) != 0) result *= square;
  }
  return wrapped(result);
}

Whole within(Whole position, Whole extent) {
  if (bits(position) >= bits(extent))
    throw UserError(fmt::format("index {} is out of range for size {}", position, extent));
  return position;
}

// clang-format off
constexpr auto kOperations = std::to_array<OpInfo>({
    {Op::Cast, "cast", 1, 1, kNeverFalls, nullptr, nullptr},
    {Op::Bitcast, "bitcast", 1, 1, kNone, nullptr, nullptr},
    {Op::Where, "where", 3, 1, kNone, nullptr, nullptr},
    {Op::Neg, "neg", 1, 1, kNone, [](Real a, Real) -> Real { return -a; },
     [](Whole a, Whole) -> Whole { return wrapped(-bits(a)); }},
    {Op::Abs, "abs", 1, 1, kNone, [](Real a, Real) -> Real { return std::abs(a); },
     [](Whole a, Whole) -> Whole { return a < 0 ? wrapped(-bits(a)) : a; }},
    {Op::Not, "not", 1, 1, kNone, nullptr, [](Whole a, Whole) -> Whole { return ~a; }},
    {Op::Floor, "floor", 1, 1, kRounds | kNeverFalls, [](Real a, Real) -> Real { return std::floor(a); }, nullptr},
    {Op::Ceil, "ceil", 1, 1, kRounds | kNeverFalls, [](Real a, Real) -> Real { return std::ceil(a); }, nullptr},
    {Op::Trunc, "trunc", 1, 1, kRounds | kNeverFalls, [](Real a, Real) -> Real { return std::trunc(a); }, nullptr},
    {Op::Round, "round", 1, 1, kRounds | kNeverFalls, [](Real a, Real) -> Real { return std::nearbyint(a); }, nullptr},
    {Op::Exp, "exp", 1, 5, kNeverFalls, [](Real a, Real) -> Real { return std::exp(a); }, nullptr},
    {Op::Expm1, "expm1", 1, 20, kNeverFalls, [](Real a, Real) -> Real { return std::expm1(a); }, nullptr},
    {Op::Log, "log", 1, 20, kNone, [](Real a, Real) -> Real { return std::log(a); }, nullptr},
    {Op::Log1p, "log1p", 1, 20, kNone, [](Real a, Real) -> Real { return std::log1p(a); }, nullptr},
    {Op::Sqrt, "sqrt", 1, 5, kNone, [](Real a, Real) -> Real { return std::sqrt(a); }, nullptr},
    {Op::Sin, "sin", 1, 20, kNone, [](Real a, Real) -> Real { return std::sin(a); }, nullptr},
    {Op::Cos, "cos", 1, 20, kNone, [](Real a, Real) -> Real { return std::cos(a); }, nullptr},
    {Op::Tan, "tan", 1, 20, kNone, [](Real a, Real) -> Real { return std::tan(a); }, nullptr},
    {Op::Asin, "asin", 1, 20, kNone, [](Real a, Real) -> Real { return std::asin(a); }, nullptr},
    {Op::Acos, "acos", 1, 20, kNone, [](Real a, Real) -> Real { return std::acos(a); }, nullptr},
    {Op::Atan, "atan", 1, 20, kNeverFalls, [](Real a, Real) -> Real { return std::atan(a); }, nullptr},
    {Op::Sinh, "sinh", 1, 20, kNeverFalls, [](Real a, Real) -> Real { return std::sinh(a); }, nullptr},
    {Op::Cosh, "cosh", 1, 20, kNone, [](Real a, Real) -> Real { return std::cosh(a); }, nullptr},
    {Op::Tanh, "tanh", 1, 12, kNeverFalls, [](Real a, Real) -> Real { return std::tanh(a); }, nullptr},
    {Op::Erf, "erf", 1, 20, kNeverFalls, [](Real a, Real) -> Real { return std::erf(a); }, nullptr},
    {Op::Rsqrt, "rsqrt", 1, 5, kNone, [](Real a, Real) -> Real { return 1 / std::sqrt(a); }, nullptr},
    {Op::Sigmoid, "sigmoid", 1, 5, kNeverFalls, [](Real a, Real) -> Real { return 1 / (1 + std::exp(-a)); }, nullptr},
    {Op::Gelu, "gelu", 1, 12, kNone, [](Real a, Real) -> Real { return a * std::erfc(-a / std::sqrt(2.0)) / 2; },
     nullptr},
    {Op::Mish, "mish", 1, 12, kNone, [](Real a, Real) -> Real { return a * std::tanh(std::log1p(std::exp(a))); },
     nullptr},
    {Op::Add, "add", 2, 1, kNone, [](Real a, Real b) -> Real { return a + b; },
     [](Whole a, Whole b) -> Whole { return wrapped(bits(a) + bits(b)); }},
    {Op::Sub, "sub", 2, 1, kNone, [](Real a, Real b) -> Real { return a - b; },
     [](Whole a, Whole b) -> Whole { return wrapped(bits(a) - bits(b)); }},
    {Op::Mul, "mul", 2, 1, kNone, [](Real a, Real b) -> Real { return a * b; },
     [](Whole a, Whole b) -> Whole { return wrapped(bits(a) * bits(b)); }},
    {Op::Div, "div", 2, 5, kNone, [](Real a, Real b) -> Real { return a / b; }, nullptr},
    {Op::TruncDiv, "trunc_div", 2, 1, kNone, nullptr,
     [](Whole a, Whole b) -> Whole { return b == 0 ? 0 : (b == -1 ? wrapped(-bits(a)) : a / b); }},
    {Op::Fmod, "fmod", 2, 20, kNone, [](Real a, Real b) -> Real { return std::fmod(a, b); },
     [](Whole a, Whole b) -> Whole { return b == 0 || b == -1 ? 0 : a % b; }},
    {Op::Pow, "pow", 2, 20, kNone, [](Real a, Real b) -> Real { return std::pow(a, b); },
     [](Whole a, Whole b) -> Whole { return power(a, b); }},
    {Op::Atan2, "atan2", 2, 20, kNone, [](Real a, Real b) -> Real { return std::atan2(a, b); }, nullptr},
    {Op::Max, "max", 2, 1, kNone, [](Real a, Real b) -> Real { return a > b || std::isnan(a) ? a : b; },
     [](Whole a, Whole b) -> Whole { return std::max(a, b); }},
    {Op::Min, "min", 2, 1, kNone, [](Real a, Real b) -> Real { return a < b || std::isnan(a) ? a : b; },
     [](Whole a, Whole b) -> Whole { return std::min(a, b); }},
    {Op::And, "and", 2, 1, kNone, nullptr, [](Whole a, Whole b) -> Whole { return a & b; }},
    {Op::Or, "or", 2, 1, kNone, nullptr, [](Whole a, Whole b) -> Whole { return a | b; }},
    {Op::Xor, "xor", 2, 1, kNone, nullptr, [](Whole a, Whole b) -> Whole { return a ^ b; }},
    {Op::ShiftLeft, "shift_left", 2, 1, kNone, nullptr,
     [](Whole a, Whole b) -> Whole { return bits(b) < 64 ? wrapped(bits(a) << b) : 0; }},
    {Op::ShiftRight, "shift_right", 2, 1, kNone, nullptr,
     [](Whole a, Whole b) -> Whole { return a >> std::min<uint64_t>(bits(b), 63); }},
    {Op::Within, "within", 2, 1, kNone, nullptr, [](Whole a, Whole b) -> Whole { return within(a, b); }},
    {Op::Eq, "eq", 2, 1, kCompares, [](Real a, Real b) -> Real { return a == b ? 1 : 0; },
     [](Whole a, Whole b) -> Whole { return a == b ? 1 : 0; }},
    {Op::Ne, "ne", 2, 1, kCompares, [](Real a, Real b) -> Real { return a != b ? 1 : 0; },
     [](Whole a, Whole b) -> Whole { return a != b ? 1 : 0; }},
    {Op::Lt, "lt", 2, 1, kCompares, [](Real a, Real b) -> Real { return a < b ? 1 : 0; },
     [](Whole a, Whole b) -> Whole { return a < b ? 1 : 0; }},
    {Op::Le, "le", 2, 1, kCompares, [](Real a, Real b) -> Real { return a <= b ? 1 : 0; },
     [](Whole a, Whole b) -> Whole { return a <= b ? 1 : 0; }},
});
// clang-format on

}  // namespace

const OpInfo& info_of(Op op) {
  static const auto by_op = [] {
    std::array<const OpInfo*, kOperations.size()> all{};
    for (const OpInfo& info : kOperations) all.at(static_cast<size_t>(info.op)) = &info;
    return all;
  }();
  return *by_op.at(static_cast<size_t>(op));
}

std::string_view name_of(Op op) { return info_of(op).name; }

int arity(Op op) { return info_of(op).arity; }

bool is_comparison(Op op) { return info_of(op).has(kCompares); }

}  // namespace kw
