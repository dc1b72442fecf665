#include "compiler/tile/accumulate.h"

#include <limits>

#include "compiler/ir/arithmetic.h"

namespace kw {

namespace {

bool is_arg(Reducer reducer) { return reducer == Reducer::ArgMax || reducer == Reducer::ArgMin; }

/// The plain reducer that finds a reducer's first part.
Reducer leading(Reducer reducer) {
  if (reducer == Reducer::ArgMax || reducer == Reducer::Softmax) return Reducer::Max;
  return reducer == Reducer::ArgMin ? Reducer::Min : reducer;
}

}  // namespace

Op op_of(Reducer reducer) {
  if (reducer == Reducer::Sum) return Op::Add;
  if (reducer == Reducer::Product) return Op::Mul;
  return reducer == Reducer::Max ? Op::Max : Op::Min;
}

std::vector<std::string> Accumulator::names() const {
  if (is_arg(reducer_)) return {"best", "best_at"};
  if (reducer_ == Reducer::Moments) return {"mean", "squares", "count"};
  if (reducer_ == Reducer::Softmax) return {"peak", "exp_sum"};
  if (reducer_ == Reducer::Sum) return {"total", "second_total", "third_total", "fourth_total"};
  return {reducer_ == Reducer::Max ? "largest" : (reducer_ == Reducer::Min ? "smallest" : "total")};
}

Scalar Accumulator::identity(size_t part, DType dtype) const {
  if (part > 0) return is_arg(reducer_) ? highest(dtype) : Scalar(0.0);
  if (leading(reducer_) == Reducer::Max) return lowest(dtype);
  if (leading(reducer_) == Reducer::Min) return highest(dtype);
  return int64_t{reducer_ == Reducer::Product ? 1 : 0};
}

State Accumulator::of_elements(tile::Value value, const Index& position) const {
  value = b_.cast(value, compute_type(b_[value].dtype));
  if (is_arg(reducer_)) return {value, b_.affine(position)};
  if (reducer_ == Reducer::Moments) return {value, b_.constant_like(value, 0.0), b_.constant_like(value, 1.0)};
  if (reducer_ == Reducer::Softmax) return {value, b_.constant_like(value, 1.0)};
  return {value};
}

State Accumulator::empty(const State& like) const {
  State state;
  for (size_t part = 0; part < like.size(); ++part) {
    const tile::ValueInfo info = b_[like[part]];
    FixedShape shape = info.shape;
    // Every part but a count varies wherever the first does.
    if (part == 1 && reducer_ != Reducer::Sum) shape = b_[b_.broadcast(like[0], shape)].shape;
    // A mean moves with its count, even that of a constant.
    if (reducer_ == Reducer::Moments && !b_[like[2]].shape.empty()) shape = b_[b_.broadcast(like[2], shape)].shape;
    state.push_back(b_.constant(identity(part, info.dtype), info.dtype, shape));
  }
  return state;
}

State Accumulator::masked(std::optional<tile::Value> mask, State state) const {
  for (size_t part = 0; part < state.size(); ++part) {
    // A maximum of minus infinity already makes its sum count for nothing.
    if (part == 1 && reducer_ == Reducer::Softmax && b_[state[1]].shape.empty()) continue;
    state[part] = b_.masked(mask, state[part], identity(part, b_[state[part]].dtype));
  }
  return state;
}

tile::Value Accumulator::finite_or_zero(tile::Value value) const {
  const tile::Value infinity = b_.constant_like(value, std::numeric_limits<double>::infinity());
  const tile::Value is_infinite = b_.apply(Op::Eq, {b_.apply(Op::Abs, {value}), infinity});
  return b_.name(b_.apply(Op::Where, {is_infinite, b_.constant_like(value, 0.0), value}), "shift");
}

tile::Value Accumulator::at_least_one(tile::Value count) const {
  return b_.apply(Op::Max, {count, b_.constant_like(count, 1.0)});
}

State Accumulator::merge(const State& a, const State& b) const {
  const auto op = [&](Op which, tile::Value x, tile::Value y) { return b_.apply(which, {x, y}); };
  if (reducer_ == Reducer::Moments) {
    const tile::Value count = op(Op::Add, a[2], b[2]);
    const tile::Value delta = b_.name(op(Op::Sub, b[0], a[0]), "delta");
    const tile::Value step = b_.name(op(Op::Mul, delta, op(Op::Div, b[2], at_least_one(count))), "move");
    const tile::Value between = op(Op::Mul, op(Op::Mul, step, a[2]), delta);
    return {op(Op::Add, a[0], step), op(Op::Add, op(Op::Add, a[1], b[1]), between), count};
  }
  if (reducer_ == Reducer::Softmax) {
    const tile::Value peak = op(Op::Max, a[0], b[0]);
    const auto rescaled = [&](const State& it) {
      return op(Op::Mul, it[1], b_.apply(Op::Exp, {op(Op::Sub, it[0], finite_or_zero(peak))}));
    };
    return {peak, op(Op::Add, rescaled(a), rescaled(b))};
  }
  if (!is_arg(reducer_)) {
    State merged;
    for (size_t part = 0; part < a.size(); ++part) merged.push_back(op(op_of(reducer_), a[part], b[part]));
    return merged;
  }
  const tile::Value best = op(op_of(leading(reducer_)), a[0], b[0]);
  const auto candidate = [&](const State& it) {
    const tile::Value is_best = op(Op::Or, op(Op::Eq, it[0], best), op(Op::Ne, it[0], it[0]));
    return b_.masked(is_best, it[1], highest(b_[it[1]].dtype));
  };
  return {best, op(Op::Min, candidate(a), candidate(b))};
}

tile::Value Accumulator::fold_part(Reducer reducer, tile::Value value, const FixedShape& extents) const {
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] == 1) continue;
    if (!b_[value].shape.empty() && b_[value].shape[axis] > 1) {
      value = b_.fold(reducer, value, static_cast<int>(axis));
    } else if (reducer == Reducer::Sum) {
      value = b_.apply(Op::Mul, {value, b_.constant_like(value, extents[axis])});
    } else if (reducer == Reducer::Product) {
      FixedShape along(extents.size(), 1);
      along[axis] = extents[axis];
      value = b_.fold(reducer, b_.broadcast(value, along), static_cast<int>(axis));
    }
  }
  return value;
}

State Accumulator::fold(const State& state, const FixedShape& extents) const {
  if (element_count(extents) == 1) return state;
  const auto op = [&](Op which, tile::Value x, tile::Value y) { return b_.apply(which, {x, y}); };
  const auto sum = [&](tile::Value value) { return fold_part(Reducer::Sum, value, extents); };
  if (reducer_ == Reducer::Moments) {
    const tile::Value count = b_.name(sum(state[2]), "count");
    const tile::Value mean = b_.name(op(Op::Div, sum(op(Op::Mul, state[2], state[0])), at_least_one(count)), "mean");
    const tile::Value delta = b_.name(op(Op::Sub, state[0], mean), "delta");
    return {mean, sum(op(Op::Add, state[1], op(Op::Mul, op(Op::Mul, state[2], delta), delta))), count};
  }
  const tile::Value first = b_.name(fold_part(leading(reducer_), state[0], extents), names()[0]);
  if (reducer_ == Reducer::Softmax) {
    return {first, sum(op(Op::Mul, state[1], b_.apply(Op::Exp, {op(Op::Sub, state[0], finite_or_zero(first))})))};
  }
  if (!is_arg(reducer_)) {
    State folded{first};
    for (size_t part = 1; part < state.size(); ++part) folded.push_back(sum(state[part]));
    return folded;
  }
  const tile::Value is_best = op(Op::Or, op(Op::Eq, state[0], first), op(Op::Ne, state[0], state[0]));
  return {first, fold_part(Reducer::Min, b_.masked(is_best, state[1], highest(b_[state[1]].dtype)), extents)};
}

State Accumulator::results(const State& state) const {
  if (reducer_ == Reducer::Softmax) return {finite_or_zero(state[0]), state[1]};
  if (reducer_ == Reducer::Moments) return {state[0], state[1]};
  return is_arg(reducer_) ? State{state[0], b_.cast(state[1], DType::Int64)} : state;
}

}  // namespace kw
