#pragma once

#include <span>
#include <string_view>

namespace kw {

/// A block of real networks, which takes `x` and leaves its result there. Each field is lines of Python, whose braces
/// sketch.cpp fills in. No two patterns use one name for a member or an input.
struct Pattern {
  std::string_view name;
  std::string_view ranks;  ///< of the operands that it suits
  std::string_view steps;
  std::string_view members;
  std::string_view inputs;  ///< assignments in `get_inputs`
};

std::span<const Pattern> patterns();

}  // namespace kw
