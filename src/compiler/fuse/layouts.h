#pragma once

#include "compiler/ir/graph.h"

/// A convolution sums over channels, and reads fastest where they are neighbours in memory. A lone one lays its input
/// out as it packs it. In a network, it is better that the convolution before it writes them so.
namespace kw {

/// Whether a convolution's result reaches another contraction.
bool has_chained_convolutions(const Graph& graph);

/// Stores the results of convolutions with their channels last, and all that follows from them in the order of its
/// largest operand. The graph's outputs and the operands of library calls keep PyTorch's order.
Graph with_channels_last(const Graph& graph);

/// Computes elementwise work and reductions in the order that their largest operand lies in, and each output in the
/// order that it is stored in. Between arguments and results that have their channels last, nothing is then transposed.
Graph with_operands_orders(const Graph& graph);

}  // namespace kw
