#pragma once

#include "compiler/ir/graph.h"

/// A kernel has one root, and a backward pass has many results that follow from the same tensors: the gradients of both
/// sides of a gate, or of a norm's input, weight and bias. Alone, each is another pass over those tensors.
///
///     before   dx = f(g, x);  y = dx @ w;  db = sum(g);  dw = sum(g * x)
///     after    dx = f(g, x);  (db, dw) = sum(g tied to dx, g * x);  y = dx @ w
///
/// A **joint sum** is a Reduce by Sum with several operands, and a Part for each. A **tie** is a Cast with further
/// operands, which do not change its value. Either is the first reader of the others, so fusion computes and stores
/// them in its kernel.
namespace kw {

/// Joins the sums over the batch, and the elementwise results, that follow the same contraction or library call and
/// read the same tensor. Only fusion may follow.
Graph with_siblings_joined(const Graph& graph);

}  // namespace kw
