#pragma once

#include "compiler/fuse/fusion.h"

namespace kw {

/// A reduction that is split across programs must end its kernel, so what follows it would take a third launch:
///
///     before   sum parts of (x - y)^2;  merge the parts;  divide by the count
///     after    sum parts of (x - y)^2;  merge the parts and divide
///
/// An elementwise kernel that alone reads such a reduction, element for element, becomes its sequel.
Plan with_sequels(const Graph& graph, Plan plan, const TargetMachine& target);

}  // namespace kw
