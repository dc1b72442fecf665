#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kw {

/// "1 task", "2 tasks". `many` is for a plural that is more than an s.
inline std::string counted(int64_t count, std::string_view one, std::string_view many = "") {
  const std::string words(count == 1 || many.empty() ? one : many);
  return std::to_string(count) + " " + words + (count != 1 && many.empty() ? "s" : "");
}

}  // namespace kw
