#include "app/command_line.h"

#include <fmt/core.h>

namespace kw {

int run_command_line(const std::vector<std::string>& arguments) {
  fmt::print("kernelwright {}\n", KERNELWRIGHT_VERSION);
  return arguments.empty() ? 0 : 2;
}

}  // namespace kw
