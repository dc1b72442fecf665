#pragma once

#include <span>
#include <vector>

#include "compiler/ir/graph.h"

namespace kw {

/// A tensor's elements in row-major order.
using Elements = std::vector<Scalar>;

/// The outputs of a graph without library calls, computed one element at a time as graph.h defines them: the
/// reference for lowerings and passes. Sums are kept in float64. A read outside an operand is an InternalError.
std::vector<Elements> evaluate(const Graph& graph, std::span<const Elements> inputs);

}  // namespace kw
