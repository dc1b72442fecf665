#pragma once

#include <string>
#include <vector>

#include "app/settings.h"

namespace kw {

/// Runs `kernelwright ARGUMENTS...`, and gives its exit status. `settings` has only what Python provides.
int run_command_line(Settings settings, std::vector<std::string> arguments);

}  // namespace kw
