#pragma once

#include "compiler/ir/value.h"

/// An update can be a choice between its values and its target, made for each element in every kernel that reads it:
///
///     y[:, 2:4] = v        becomes    where(2 <= j < 4, v[i, j - 2], y[i, j])
///     y.scatter(1, p, v)   becomes    where(p[i] == j, v[i], y[i, j])
///
/// That needs no tensor and no launch of its own, and its order is fixed, but every element tests every write.
namespace kw {

/// How many tests each element of an Update's result would make, if it can be an overlay.
std::optional<Extent> overlay_tests(const Graph& graph, NodeId update);

/// `update` has its operands in `builder`.
Value overlay(Builder& builder, const Node& update);

}  // namespace kw
