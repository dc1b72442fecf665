#include "base/error.h"

#include <fmt/core.h>

namespace kw {

void broken(std::string_view what, const char* file, int line) {
  const std::string_view path = file;
  throw InternalError(fmt::format("internal error at {}:{}: {}", path.substr(path.rfind('/') + 1), line, what));
}

}  // namespace kw
