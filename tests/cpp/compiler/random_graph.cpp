#include "random_graph.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "compiler/lower/families.h"

namespace kw {

Shape RandomGraph::shape() {
  Shape extents(between(2, 3));
  for (Extent& extent : extents) extent = between(1, 8);
  return extents;
}

Value RandomGraph::input(const Shape& shape) {
  Elements elements(fixed(element_count(shape)));
  for (Scalar& element : elements) element = std::normal_distribution<double>()(engine_);
  inputs.push_back(std::move(elements));
  return {builder, builder.add({Input{static_cast<int>(inputs.size()) - 1}, {}, shape, DType::Float64})};
}

Value RandomGraph::contraction() {
  if (between(0, 3) == 0) {
    const Shape space{between(1, 12), between(1, 24), between(2, 4)};
    const Coordinates at = axes_of(space);
    const Value lhs = input({space[0], space[2]});
    const Value rhs = input({space[1], space[2]});
    return {builder, builder.contract(lhs.id(), rhs.id(), {space[0], space[1]},
                                      {{space[2]}, {{at[0], at[2]}}, {{at[1], at[2]}}})};
  }
  const bool transposed = between(0, 1) == 1;
  const int64_t groups = between(1, 2);
  const int64_t from = between(1, 2);
  const int64_t to = between(1, 3);
  Shape x{between(1, 2), groups * from};
  Shape weight = transposed ? Shape{groups * from, to} : Shape{groups * to, from};
  Shape result{x[0], groups * to};
  std::array<std::vector<SourceValue>, 3> settings;
  const int64_t dimensions = between(1, 2);
  for (int64_t axis = 0; axis < dimensions; ++axis) {
    const int64_t stride = std::max<int64_t>(between(0, 3), 1);
    const int64_t dilation = std::max<int64_t>(between(0, 2), 1);
    weight.push_back(between(1, 3));
    const int64_t reach = (fixed(weight.back()) - 1) * dilation;
    const int64_t padding = between(0, reach / 2);
    x.push_back(between(1, dimensions == 1 ? 16 : 5) + (transposed ? 0 : reach));
    result.push_back(transposed ? (fixed(x.back()) - 1) * stride - 2 * padding + reach + between(1, stride)
                                : (fixed(x.back()) + 2 * padding - reach - 1) / stride + 1);
    settings[0].push_back({stride});
    settings[1].push_back({padding});
    settings[2].push_back({dilation});
  }
  const SourceOperator op{.arguments = {{"input", {TensorId{0}}},
                                        {"weight", {TensorId{1}}},
                                        {"stride", {settings[0]}},
                                        {"padding", {settings[1]}},
                                        {"dilation", {settings[2]}},
                                        {"transposed", {transposed}},
                                        {"groups", {groups}}},
                          .results = {{result, DType::Float64}}};
  const std::vector<LoweredTensor> tensors{{input(x).id()}, {input(weight).id()}};
  Lowerings table;
  add_convolutions(table);
  return table.by_target().at("aten.convolution.default")(Call(builder, op, tensors, 2))[0];
}

ReducedTiles RandomGraph::tiling_of(Value x) {
  ReducedTiles tiling{x.id()};
  for (const int64_t extent : fixed(x.shape())) {
    const std::array lengths{int64_t{1}, int64_t{1}, extent, std::min(extent, between(2, 4))};
    tiling.lengths.push_back(lengths.at(between(0, 3)));
    tiling.counts.push_back(extent / tiling.lengths.back());
  }
  return tiling;
}

Node RandomGraph::view_of(NodeId operand, const Shape& from) {
  Shape shape = from;
  const auto axis = static_cast<int>(between(0, static_cast<int64_t>(from.size()) - 1));
  View view{{}, static_cast<double>(between(0, 1))};
  Coordinates& at = view.access.coordinates;
  const int64_t kind = between(0, 3);
  if (kind == 0) {
    std::swap(shape[0], shape[axis]);
    at = axes_of(shape);
    std::swap(at[0], at[axis]);
  } else if (kind == 1) {
    shape[axis] = between(1, fixed(from[axis]) + 2);
    at = axes_of(shape);
    at[axis] = at[axis] * between(-1, 2) + between(-1, 2);
    view.access.bounds.push_back({at[axis], from[axis]});
  } else if (kind == 2) {
    shape.insert(shape.begin() + axis, between(1, 2));
    at = axes_of(shape);
    at.erase(at.begin() + axis);
  } else {
    std::shuffle(shape.begin(), shape.end(), engine_);
    if (shape.size() > 2) {
      shape[0] *= shape.back();
      shape.pop_back();
    }
    at = unflatten(flatten(axes_of(shape), shape), from);
  }
  return {view, {operand}, shape, DType::Float64};
}

Value RandomGraph::broadcast_input(Value like) {
  if (between(0, 1) == 0) return like.constant(static_cast<double>(between(-4, 4)) / 2);
  Shape shape = like.shape();
  for (Extent& extent : shape) extent = between(0, 2) == 0 ? extent : 1;
  return input(shape);
}

Value RandomGraph::map_step(Value x) {
  constexpr std::array kUnary{Op::Neg, Op::Tanh, Op::Sigmoid, Op::Abs, Op::Sin};
  constexpr std::array kBinary{Op::Add, Op::Add, Op::Sub, Op::Mul, Op::Mul, Op::Max, Op::Min};
  const int64_t kind = between(0, 9);
  if (kind < 2) return map(kUnary.at(between(0, 4)), x);
  if (kind == 2) return map(between(0, 1) == 0 ? Op::Max : Op::Add, x, x * (between(0, 1) == 0 ? 0.1 : -2.0));
  const Value other = broadcast_input(x);
  if (kind == 3) return x / (other * other + 1);
  const Op op = kBinary.at(between(0, 6));
  return between(0, 3) == 0 ? map(op, other, x) : map(op, x, other);
}

Value RandomGraph::step(Value x) {
  constexpr std::array kReducers{Reducer::Sum, Reducer::Sum, Reducer::Max, Reducer::Min};
  const int64_t kind = between(0, 12);
  if (kind < 6) return map_step(x);
  if (kind < 10) {
    const Reducer reducer = kReducers.at(between(0, 3));
    return reduce_tiles(reducer, x, tiling_of(x));
  }
  if (kind == 10) return x.sibling(builder.add(view_of(x.id(), x.shape())));
  const Value pair = x.reduced(kind == 11 ? Reducer::Moments : Reducer::Softmax, {axis_of(x)});
  return (x - pair.part(0)) * (map(Op::Rsqrt, pair.part(1) + 1) * broadcast_input(pair.part(1)));
}

bool agree(const Graph& a, const Graph& b, const std::vector<Elements>& inputs) {
  verify(a);
  verify(b);
  const auto close = [](const Scalar& x, const Scalar& y) {
    return std::abs(as_double(x) - as_double(y)) <= 1e-9 * (1 + std::abs(as_double(x)));
  };
  const auto same = [&](const Elements& x, const Elements& y) { return std::ranges::equal(x, y, close); };
  return std::ranges::equal(evaluate(a, inputs), evaluate(b, inputs), same) &&
         a[a.outputs[0]].shape == b[b.outputs[0]].shape;
}

}  // namespace kw
