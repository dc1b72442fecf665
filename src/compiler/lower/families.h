#pragma once

#include "compiler/lower/call.h"

namespace kw {

// Each adds one family of operators, from the file of that name.
void add_activations(Lowerings& table);
void add_convolutions(Lowerings& table);
void add_elementwise(Lowerings& table);
void add_factories(Lowerings& table);
void add_groups(Lowerings& table);
void add_indexing(Lowerings& table);
void add_losses(Lowerings& table);
void add_matmuls(Lowerings& table);
void add_norms(Lowerings& table);
void add_orderings(Lowerings& table);
void add_pools(Lowerings& table);
void add_recurrences(Lowerings& table);
void add_reductions(Lowerings& table);
void add_resampling(Lowerings& table);
void add_scatters(Lowerings& table);
void add_special_functions(Lowerings& table);
void add_views(Lowerings& table);

/// The operator as a Library node, and a node for each of its results.
Results call_library(const Call& call);
/// Whether it draws random numbers, and takes only a shape, a dtype and strides from its one tensor.
bool draws_like_its_operand(const SourceOperator& op);
/// Such an operator on an empty tensor with its axes in this order, so that no kernel need compute its operand.
Results call_draw(const Call& call, const SourceValue& order);

/// `cat` or `stack` as a Join node, however many its pieces, unless it runs along a run-time extent.
Results lower_as_join(const Call& call);

// Formulas that several families share.

Value power(Value base, double exponent);
/// x log(y), and 0 where x is 0.
Value xlogy(Value x, Value y);
Value inverse_sinh(Value x);
Value inverse_cosh(Value x);
Value inverse_tanh(Value x);
/// Good for float32, not for float64.
Value complementary_erf(Value x);
Value log_sigmoid(Value x);
Value vector_norm(Value x, double order, const std::vector<int>& axes);
Value softmax(Value x, int axis);
Value log_softmax(Value x, int axis);
/// A tensor of per-channel values, shaped to broadcast along axis 1 of a tensor of this rank.
Value per_channel(Value values, int rank);
/// Positions 0, 1, ... along one axis, shaped to broadcast against `shape`.
Value positions_along(Builder& builder, const Shape& shape, int axis);
/// The user's positions along an axis of this extent, as Int64. One outside it is an error when the kernel runs.
Value within(Value positions, Extent extent);
/// Positions as Python counts them, where a negative one is from the end, as Int64 from the start.
Value from_start(Value positions, Extent extent);
/// `x` with each element of `part` at coordinates that follow from its own.
Value overwritten(Value x, Value part, Coordinates at);
/// `x` with an axis of extent one inserted at `axis`.
Value unsqueezed(Value x, int axis);
/// As torch.nn.functional.linear without a bias, in the operands' compute type.
Value linear(Value x, Value weight, Precision precision);
/// source[..., p0, p1, ..., :] with the first of the broadcast positions, none of them negative, on `axis`.
Value take(Value source, int axis, const std::vector<Value>& positions);

}  // namespace kw
