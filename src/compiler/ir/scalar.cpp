#include "compiler/ir/scalar.h"

#include <fmt/core.h>

namespace kw {

double as_double(const Scalar& value) {
  return std::visit([](auto number) { return static_cast<double>(number); }, value);
}

std::string to_string(const Scalar& value) {
  const auto* integer = std::get_if<int64_t>(&value);
  return integer != nullptr ? std::to_string(*integer) : fmt::format("{}", std::get<double>(value));
}

}  // namespace kw
