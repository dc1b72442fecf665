#include "compiler/ir/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "compiler/ir/operations.h"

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
  const OpInfo& info = info_of(op);
  ensure(info.takes(is_float(from)), "an operation suits its dtype");
  if (is_float(from)) return convert(info.of_floats(as_double(a), as_double(b)), to);
  if (op == Op::Not && from == DType::Bool) return int64_t{as_double(a) == 0};
  return convert(info.of_integers(std::get<int64_t>(a), std::get<int64_t>(b)), to);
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
