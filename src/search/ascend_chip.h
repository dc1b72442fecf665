#pragma once

#include <string>
#include <string_view>

#include "hardware/chip.h"
#include "judge/process/worker.h"

namespace kw {

/// The name of the chip to work for: `named` if there is one, else an NPU if the target, the machine or the
/// `candidate` calls for one, else empty. Throws a UserError if `target` does not run on the named chip.
std::string settled_chip(Target target, const std::string& named, const Machine& machine,
                         std::string_view candidate = "");

}  // namespace kw
