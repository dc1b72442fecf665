#include "compiler/ir/value.h"

#include <algorithm>
#include <numeric>

#include "compiler/ir/arithmetic.h"

namespace kw {

Value Value::sliced(int axis, const Index& start, Extent count, Extent step, Scalar fill) const {
  Shape result = shape();
  result[axis] = count;
  Coordinates at = axes_of(result);
  at[axis] = at[axis] * step + start;
  return viewed(result, {at, {{at[axis], extent(axis)}}}, fill);
}

Value Value::number(Extent value) const {
  // An index has 32 bits, which a product of sizes need not fit.
  Value product = sibling(builder_->fill(value.factor(), {}, DType::Int64));
  for (const Size* size : value.sizes()) product = sibling(builder_->iota(Extent(*size), {})) * product;
  return product.to(dtype());
}

Value Value::share(Extent count, double less) const {
  if (is_run_time(count)) return *this * (1 / (less == 0 ? number(count) : map(Op::Max, number(count) - less, 0)));
  return *this * (1 / std::max(static_cast<double>(fixed(count)) - less, 0.0));
}

Extent Value::count(const std::vector<int>& axes) const {
  Extent total = 1;
  for (const int axis : axes) total *= extent(axis);
  return total;
}

Value Operand::beside(const Operand& other) const {
  if (const auto* value = std::get_if<Value>(&content_)) return *value;
  if (const auto* size = std::get_if<Extent>(&content_)) return std::get<Value>(other.content_).number(*size);
  return std::get<Value>(other.content_).constant(std::get<Scalar>(content_));
}

Value map(Op op, Value a) { return a.sibling(a.builder().map(op, {a.id()})); }

Value map(Op op, const Operand& a, const Operand& b) {
  const Value left = a.beside(b);
  return left.sibling(left.builder().map(op, {left.id(), b.beside(a).id()}));
}

Value where(Value condition, const Operand& a, const Operand& b) {
  return condition.sibling(condition.builder().map(Op::Where, {condition.id(), a.beside(b).id(), b.beside(a).id()}));
}

Value clamp(Value x, const Operand& low, const Operand& high) { return map(Op::Min, map(Op::Max, x, low), high); }

Value gather(Value source, int axis, Value positions) {
  return source.sibling(
      source.builder().add({Gather{axis}, {source.id(), positions.id()}, positions.shape(), source.dtype()}));
}

Scalar identity_of(Reducer reducer, DType dtype) {
  if (reducer == Reducer::Sum) return int64_t{0};
  return reducer == Reducer::Max ? lowest(dtype) : highest(dtype);
}

Value holds(Builder& builder, const Bound& bound, const Shape& shape) {
  if (bound.always_holds() || bound.never_holds()) {
    return {builder, builder.fill(int64_t{bound.always_holds()}, shape, DType::Bool)};
  }
  const Value position(builder, builder.iota(bound.value, shape));
  if (bound.value.range().low >= 0) return less(position, bound.limit);
  const Value started = at_most(0, position);
  return bound.value.stays_below(bound.limit) ? started : started & less(position, bound.limit);
}

Value concatenated(const std::vector<Value>& pieces, int axis, Extent total) {
  Value joined = pieces[0].sliced(axis, 0, total);
  Index start;
  for (size_t i = 1; i < pieces.size(); ++i) {
    start = start + pieces[i - 1].extent(axis);
    const Value piece = pieces[i].sliced(axis, start * -1, total);
    const Index at = Index::variable(axis, total);
    const std::optional<Extent> limit = start.as_extent();
    const Bound is_before = limit ? Bound{at, *limit} : Bound{start - 1 - at, Extent::unbounded()};
    joined = where(holds(joined.builder(), is_before, joined.shape()), joined, piece);
  }
  return joined;
}

std::vector<int> axis_range(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace kw
