#pragma once

#include <string>
#include <vector>

#include "app/settings.h"

namespace kw {

/// Runs `kernelwright ARGUMENTS...`, with workers in the interpreter `python`, and gives its exit status.
int run_command_line(const std::string& python, const JoinCluster& join_cluster, std::vector<std::string> arguments);

}  // namespace kw
