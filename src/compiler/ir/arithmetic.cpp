#include "compiler/ir/arithmetic.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace kw {

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Rounds to the nearest number with `digits` significant bits and an exponent within `max_exponent`, ties to even.
double round_to(double value, int digits, int max_exponent) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int unit = std::max(std::ilogb(value), 1 - max_exponent) - digits + 1;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
  return std::abs(rounded) >= std::ldexp(1.0, max_exponent + 1) ? std::copysign(kInfinity, value) : rounded;
}

int64_t bits_of(double value, DType dtype) {
  if (dtype == DType::Float64) return std::bit_cast<int64_t>(value);
  const auto single = std::bit_cast<int32_t>(static_cast<float>(value));
  if (dtype == DType::Float32) return single;
  if (dtype == DType::BFloat16) return single >> 16;
  const int64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  return sign | (std::bit_cast<int32_t>(static_cast<float>(std::ldexp(std::abs(value), -112))) >> 13);
}

double from_bits(int64_t bits, DType dtype) {
  if (dtype == DType::Float64) return std::bit_cast<double>(bits);
  const auto low = static_cast<uint32_t>(bits);
  if (dtype == DType::Float32) return std::bit_cast<float>(low);
  if (dtype == DType::BFloat16) return std::bit_cast<float>(low << 16);
  const uint32_t magnitude = low & 0x7fff;
  if (magnitude > 0x7c00) return std::nan("");
  const double value = magnitude == 0x7c00 ? kInfinity : std::ldexp(double{std::bit_cast<float>(magnitude << 13)}, 112);
  return (low & 0x8000) != 0 ? -value : value;
}

Scalar bitcast(const Scalar& value, DType from, DType to) {
  const int64_t bits = is_float(from) ? bits_of(as_double(value), from) : std::get<int64_t>(value);
  return is_float(to) ? Scalar(from_bits(bits, to)) : convert(bits, to);
}

template <class T>
int64_t compare(Op op, T a, T b) {
  return op == Op::Eq ? a == b : (op == Op::Ne ? a != b : (op == Op::Lt ? a < b : a <= b));
}

double apply_to_floats(Op op, double a, double b) {
  // clang-format off
  switch (op) {
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Floor: return std::floor(a);
    case Op::Ceil: return std::ceil(a);
    case Op::Trunc: return std::trunc(a);
    case Op::Round: return std::nearbyint(a);
    case Op::Exp: return std::exp(a);
    case Op::Expm1: return std::expm1(a);
    case Op::Log: return std::log(a);
    case Op::Log1p: return std::log1p(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Rsqrt: return 1 / std::sqrt(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tan: return std::tan(a);
    case Op::Asin: return std::asin(a);
    case Op::Acos: return std::acos(a);
    case Op::Atan: return std::atan(a);
    case Op::Sinh: return std::sinh(a);
    case Op::Cosh: return std::cosh(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Sigmoid: return 1 / (1 + std::exp(-a));
    case Op::Gelu: return a * std::erfc(-a / std::sqrt(2.0)) / 2;
    case Op::Mish: return a * std::tanh(std::log1p(std::exp(a)));
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Fmod: return std::fmod(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Atan2: return std::atan2(a, b);
    case Op::Max: return a > b || std::isnan(a) ? a : b;
    case Op::Min: return a < b || std::isnan(a) ? a : b;
    default: broken("an integer operation has float operands");
  }
  // clang-format on
}

uint64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0) return std::abs(base) == 1 ? power(base, exponent & 1) : 0;
  uint64_t result = 1;
  for (auto square = static_cast<uint64_t>(base); exponent > 0; exponent >>= 1, square *= square) {
    if ((exponent & 1) != 0) result *= square;
  }
  return result;
}

/// Unsigned, so that overflow wraps.
uint64_t apply_to_integers(Op op, int64_t a, int64_t b, DType dtype) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  // clang-format off
  switch (op) {
    case Op::Neg: return -x;
    case Op::Abs: return a < 0 ? -x : x;
    case Op::Not: return dtype == DType::Bool ? x ^ 1 : ~x;
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::TruncDiv: return b == 0 ? 0 : (b == -1 ? -x : a / b);
    case Op::Fmod: return b == 0 || b == -1 ? 0 : a % b;
    case Op::Pow: return power(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Min: return std::min(a, b);
    case Op::And: return x & y;
    case Op::Or: return x | y;
    case Op::Xor: return x ^ y;
    case Op::ShiftLeft: return y < 64 ? x << y : 0;
    case Op::ShiftRight: return a >> std::min<uint64_t>(y, 63);
    case Op::Within: return x < y ? x : throw UserError(fmt::format("index {} is out of range for size {}", a, b));
    default: broken("a float operation has integer operands");
  }
  // clang-format on
}

}  // namespace

Scalar convert(const Scalar& value, DType dtype) {
  const double real = as_double(value);
  if (dtype == DType::Bool) return int64_t{real != 0};
  if (dtype == DType::Float64) return real;
  if (dtype == DType::Float32) return round_to(real, 24, 127);
  if (dtype == DType::BFloat16) return round_to(real, 8, 127);
  if (dtype == DType::Float16) return round_to(real, 11, 15);
  // Its exponents are those of a format with a largest of 7, and one more.
  if (dtype == DType::Float8)
    return std::abs(real) < 1 ? round_to(real, 4, 7) : round_to(std::clamp(real, -448.0, 448.0), 4, 8);
  int64_t whole = std::numeric_limits<int64_t>::min();
  if (const auto* exact = std::get_if<int64_t>(&value)) {
    whole = *exact;
  } else if (std::abs(real) < 0x1p63) {
    whole = static_cast<int64_t>(real);
  }
  if (dtype == DType::UInt8) return whole & 0xff;
  const int spare = 64 - 8 * byte_size(dtype);
  return whole << spare >> spare;
}

Scalar apply(Op op, std::span<const Scalar> operands, DType from, DType to) {
  if (op == Op::Where) return convert(operands[as_double(operands[0]) != 0 ? 1 : 2], to);
  const Scalar a = convert(operands.front(), from);
  const Scalar b = convert(operands.back(), from);
  if (op == Op::Cast) return convert(a, to);
  if (op == Op::Bitcast) return bitcast(a, from, to);
  if (is_float(from)) {
    if (is_comparison(op)) return compare(op, as_double(a), as_double(b));
    return convert(apply_to_floats(op, as_double(a), as_double(b)), to);
  }
  if (is_comparison(op)) return compare(op, std::get<int64_t>(a), std::get<int64_t>(b));
  return convert(static_cast<int64_t>(apply_to_integers(op, std::get<int64_t>(a), std::get<int64_t>(b), from)), to);
}

Scalar lowest(DType dtype) {
  if (is_float(dtype)) return -kInfinity;
  if (dtype == DType::Bool || dtype == DType::UInt8) return int64_t{0};
  return std::numeric_limits<int64_t>::min() >> (64 - 8 * byte_size(dtype));
}

Scalar highest(DType dtype) {
  if (is_float(dtype)) return kInfinity;
  return convert(~std::get<int64_t>(lowest(dtype)), dtype);
}

}  // namespace kw
