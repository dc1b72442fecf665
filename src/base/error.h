#pragma once

#include <stdexcept>
#include <string_view>

namespace kw {

/// Something the user can put right: a bad file, flag or task. The message is shown as it is.
struct UserError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A broken invariant: a bug in Kernelwright.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

[[noreturn]] void broken(std::string_view what, const char* file = __builtin_FILE(), int line = __builtin_LINE());

inline void ensure(bool holds, std::string_view what, const char* file = __builtin_FILE(),
                   int line = __builtin_LINE()) {
  if (!holds) broken(what, file, line);
}

}  // namespace kw
