#pragma once

#include <set>

#include "compiler/ir/value.h"

/// Quantised weights are written as elementwise work that expands an input of few bits, and then a matmul. Stored, the
/// expansion would take several times the memory and the time of the weights, so the matmul's kernel computes it.
namespace kw {

/// Whether tensors of this dtype may hold quantised values, one or several to an element.
bool may_hold_levels(DType dtype);

/// The maps and views that expand a matmul's operand from such an input, with scales and the like from smaller ones.
/// Empty for any other operand.
std::set<NodeId> expansion_of(const Graph& graph, NodeId operand);

/// Whether it is a matmul whose tiles can compute its operands.
bool takes_expansions(const Node& node);
/// Whether it is a matmul of few rows, as a sum of products.
bool is_thin_sum(const Node& node);

/// The expansions of both kinds of matmul.
std::set<NodeId> expansions_in(const Graph& graph);

/// An expansion's value in float32, with no rounding on the way and no instruction that converts. A GPU has a quarter
/// or less of its usual rate for either.
Value in_float32(Value expansion);

}  // namespace kw
