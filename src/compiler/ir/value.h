#pragma once

#include "compiler/ir/builder.h"

namespace kw {

/// A node together with its builder, so that lowerings and rewrites read as formulas: `x * map(Op::Sigmoid, x)`.
/// Operands broadcast, and a number takes the dtype of the tensor beside it.
class Value {
 public:
  Value(Builder& builder, NodeId id) : builder_(&builder), id_(id) {}

  NodeId id() const { return id_; }
  Builder& builder() const { return *builder_; }
  /// Another node of the same builder.
  Value sibling(NodeId id) const { return {*builder_, id}; }
  /// The next appended node invalidates it.
  const Node& node() const { return (*builder_)[id_]; }
  Shape shape() const { return node().shape; }
  int rank() const { return static_cast<int>(node().shape.size()); }
  Extent extent(int axis) const { return node().shape[axis < 0 ? axis + rank() : axis]; }
  DType dtype() const { return node().dtype; }

  /// A constant of this value's dtype, without axes.
  Value constant(Scalar number) const { return sibling(builder_->fill(number, {}, dtype())); }
  /// The same, of a number that may be known only at run time.
  Value number(Extent value) const;
  Value to(DType dtype) const { return sibling(builder_->cast(id_, dtype)); }
  Value bits_as(DType dtype) const { return sibling(builder_->bitcast(id_, dtype)); }
  Value widened() const { return to(compute_type(dtype())); }
  Value reshaped(Shape shape) const { return sibling(builder_->reshape(id_, std::move(shape))); }
  Value broadcast(Shape shape) const { return sibling(builder_->broadcast(id_, std::move(shape))); }
  Value permuted(const std::vector<int>& order) const { return sibling(builder_->permute(id_, order)); }
  Value viewed(Shape shape, Access access, Scalar fill = int64_t{0}) const {
    return sibling(builder_->view(id_, std::move(shape), std::move(access), fill));
  }
  /// `count` positions along an axis, from `start` in steps of `step`. Those outside the tensor are `fill`.
  Value sliced(int axis, const Index& start, Extent count, Extent step = 1, Scalar fill = int64_t{0}) const;
  Value reduced(Reducer reducer, std::vector<int> axes) const {
    return sibling(builder_->reduce(reducer, id_, std::move(axes)));
  }
  Value sum(std::vector<int> axes) const { return reduced(Reducer::Sum, std::move(axes)); }
  /// This divided by `count - less`, or by zero if that is negative.
  Value share(Extent count, double less = 0) const;
  Value mean(const std::vector<int>& axes) const { return sum(axes).share(count(axes)); }
  Value part(int position) const { return sibling(builder_->part(id_, position)); }
  /// The number of elements that a reduction over `axes` takes in.
  Extent count(const std::vector<int>& axes) const;

 private:
  Builder* builder_;
  NodeId id_;
};

/// A Value or a number.
class Operand {
 public:
  Operand(Value value) : content_(value) {}                   // NOLINT(google-explicit-constructor)
  Operand(Scalar number) : content_(number) {}                // NOLINT(google-explicit-constructor)
  Operand(double number) : content_(Scalar(number)) {}        // NOLINT(google-explicit-constructor)
  Operand(int64_t number) : content_(Scalar(number)) {}       // NOLINT(google-explicit-constructor)
  Operand(int number) : content_(Scalar(int64_t{number})) {}  // NOLINT(google-explicit-constructor)
  Operand(Extent number) : content_(number) {}                // NOLINT(google-explicit-constructor)

  /// This, or if it is a number, that number in the dtype of `other`, which must then be a Value.
  Value beside(const Operand& other) const;

 private:
  std::variant<Value, Scalar, Extent> content_;
};

Value map(Op op, Value a);
Value map(Op op, const Operand& a, const Operand& b);
Value where(Value condition, const Operand& a, const Operand& b);
Value clamp(Value x, const Operand& low, const Operand& high);
/// As torch.gather.
Value gather(Value source, int axis, Value positions);
/// What a Sum, a Max or a Min starts from.
Scalar identity_of(Reducer reducer, DType dtype);
/// Where the bound holds, as a Bool tensor of this shape.
Value holds(Builder& builder, const Bound& bound, const Shape& shape);
/// The pieces, one after the other along `axis`, where they come to `total`.
Value concatenated(const std::vector<Value>& pieces, int axis, Extent total);
/// Every element of that tests each piece, so past this many it is slower than a copy.
inline constexpr size_t kMostConcatenated = 16;
/// first, first + 1, ..., end - 1.
std::vector<int> axis_range(int first, int end);

inline Value operator-(Value a) { return map(Op::Neg, a); }
inline Value operator+(const Operand& a, const Operand& b) { return map(Op::Add, a, b); }
inline Value operator-(const Operand& a, const Operand& b) { return map(Op::Sub, a, b); }
inline Value operator*(const Operand& a, const Operand& b) { return map(Op::Mul, a, b); }
inline Value operator/(const Operand& a, const Operand& b) { return map(Op::Div, a, b); }
inline Value operator&(Value a, Value b) { return map(Op::And, a, b); }
inline Value operator|(Value a, Value b) { return map(Op::Or, a, b); }
inline Value less(const Operand& a, const Operand& b) { return map(Op::Lt, a, b); }
inline Value at_most(const Operand& a, const Operand& b) { return map(Op::Le, a, b); }
inline Value equal(const Operand& a, const Operand& b) { return map(Op::Eq, a, b); }
inline Value unequal(const Operand& a, const Operand& b) { return map(Op::Ne, a, b); }

}  // namespace kw
