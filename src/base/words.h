#pragma once

#include <cctype>

namespace kw {

/// Whether it may be part of an ASCII identifier.
inline bool is_in_word(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

}  // namespace kw
