#pragma once

#include "compiler/lower/call.h"

// Lowers a jaxpr. An operator's target is "jax." and its primitive's name. Its arguments are the list "operands" and
// the primitive's parameters, with the fields of a named tuple among them taken apart.
namespace kw {

using Primitives = std::map<std::string, Lowering, std::less<>>;

/// Null if the primitive has none.
const Lowering* primitive_lowering(std::string_view target);

/// The primitive as a Library node, and a node for each of its results.
Results call_primitive(const Call& call);

// Each adds one family of primitives, from the file of that name.
void add_jax_elementwise(Primitives& table);
void add_jax_reductions(Primitives& table);
void add_jax_views(Primitives& table);

/// An operand in its own dtype.
Value operand_at(const Call& call, size_t position);
/// A parameter that is a list of integers, or that is inside such lists at `path`. None is empty.
FixedShape integers_at(const Call& call, std::string_view name, std::initializer_list<size_t> path = {});
/// Reads position `at` of an axis of `extent` elements that lie `spacing` apart, with holes between them.
void read_spaced(Access& access, size_t axis, const Index& at, Extent extent, int64_t spacing);

}  // namespace kw
