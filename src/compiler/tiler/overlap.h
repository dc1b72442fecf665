#pragma once

#include <set>

#include "compiler/tiler/launches.h"

namespace kw {

/// Lets each of a step's tile programs start while the kernel before it ends (programmatic dependent launch). It first
/// loads what it can of the `settled` inputs, which no kernel writes, and then waits:
///
///     x = load(x_ptr); w = load(w_ptr)    becomes    w = load(w_ptr); await; x = load(x_ptr)
Launches overlapped(Launches all, const std::set<std::string>& settled);

}  // namespace kw
