#include "compiler/ir/scalar.h"

#include <fmt/core.h>

#include <array>

namespace kw {

namespace {

constexpr std::array<std::string_view, static_cast<size_t>(Op::Where) + 1> kNames{
    "cast",  "bitcast",    "neg",         "abs",    "not",   "floor",   "ceil", "trunc", "round", "exp",
    "expm1", "log",        "log1p",       "sqrt",   "rsqrt", "sin",     "cos",  "tan",   "asin",  "acos",
    "atan",  "sinh",       "cosh",        "tanh",   "erf",   "sigmoid", "gelu", "mish",  "add",   "sub",
    "mul",   "div",        "trunc_div",   "fmod",   "pow",   "atan2",   "max",  "min",   "and",   "or",
    "xor",   "shift_left", "shift_right", "within", "eq",    "ne",      "lt",   "le",    "where"};
static_assert(kNames.back() == "where", "every operation has a name");

}  // namespace

double as_double(const Scalar& value) {
  return std::visit([](auto number) { return static_cast<double>(number); }, value);
}

std::string_view name_of(Op op) { return kNames.at(static_cast<size_t>(op)); }

int arity(Op op) { return op < Op::Add ? 1 : (op < Op::Where ? 2 : 3); }

bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }

std::string to_string(const Scalar& value) {
  const auto* integer = std::get_if<int64_t>(&value);
  return integer != nullptr ? std::to_string(*integer) : fmt::format("{}", std::get<double>(value));
}

}  // namespace kw
