#pragma once

#include "compiler/host/forward.h"
#include "compiler/tiler/launches.h"

namespace kw {

/// A step's kernels, and the function that allocates its results and launches them.
/// A step that reads no tensor takes one argument, `like`, for its device.
std::string step_code(const Launches& launches, const std::string& name, const std::string& purpose, const Chip& chip);

/// A file of `code` with the imports and device functions that it needs.
std::string step_file(const std::string& code);

/// The whole file: the model's constructor, a module whose forward runs the plan, `code`, and what those need.
std::string module_file(const HostPlan& planned, const std::string& code, const TargetMachine& target);

}  // namespace kw
