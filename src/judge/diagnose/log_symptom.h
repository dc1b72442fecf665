#pragma once

#include <string_view>

namespace kw {

/// A phrase in a compiler's or a runtime's message, and its diagnosis.
struct LogSymptom {
  std::string_view phrase;
  std::string_view kind;
  std::string_view cause;
  std::string_view fix;
};

}  // namespace kw
