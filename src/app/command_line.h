#pragma once

#include <string>
#include <vector>

namespace kw {

/// Runs `kernelwright ARGUMENTS...` and gives its exit status.
int run_command_line(const std::vector<std::string>& arguments);

}  // namespace kw
