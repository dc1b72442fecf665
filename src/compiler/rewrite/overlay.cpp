#include "compiler/rewrite/overlay.h"

#include <algorithm>
#include <set>
#include <utility>

namespace kw {

namespace {

/// Where each element of a tensor of this shape finds its value, if values of that rank are stored `at` it.
std::optional<Access> inverted(const Coordinates& at, const Shape& shape, size_t rank) {
  Access access{Coordinates(rank)};
  std::set<int> found;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (at[axis].as_variable() >= 0 && at[axis].end() == shape[axis] && found.insert(at[axis].as_variable()).second) {
      access.coordinates[at[axis].as_variable()] = axes_of(shape)[axis];
      continue;
    }
    std::vector<Index::Term> terms = at[axis].terms();
    std::erase_if(terms, [](const Index::Term& term) { return term.kind == Index::Kind::Size; });
    std::sort(terms.begin(), terms.end(),
              [](const auto& a, const auto& b) { return a.factor.factor() > b.factor.factor(); });
    Index inner;
    for (const Index::Term& term : terms) inner = inner + Index::of(term);
    Index rest = axes_of(shape)[axis] - (at[axis] - inner);
    for (const Index::Term& term : terms) {
      inner = inner - Index::of(term);
      if (term.dividend || is_run_time(term.factor) || term.factor.factor() < 0 || !inner.stays_below(term.factor) ||
          !found.insert(term.variable).second) {
        return std::nullopt;
      }
      access.coordinates[term.variable] = rest / term.factor;
      access.bounds.push_back({rest, term.size * term.factor});
      rest = rest % term.factor;
    }
    access.bounds.push_back({rest, 1});
  }
  std::erase_if(access.bounds, [](const Bound& bound) { return bound.always_holds(); });
  return access;
}

/// The target in a shape in which the region can be inverted, and that inverse.
std::optional<std::pair<Shape, Access>> inverse_of(const Node& update, const Shape& values) {
  const Coordinates& at = update.as<Update>()->region.at;
  if (const std::optional<Access> access = inverted(at, update.shape, values.size())) return {{update.shape, *access}};
  const Shape flat{element_count(update.shape)};
  const std::optional<Access> access = inverted({flatten(at, update.shape)}, flat, values.size());
  return access ? std::optional(std::pair{flat, *access}) : std::nullopt;
}

/// A scatter along one axis, seen as a list of writes for each row of the target.
struct Rows {
  int axis = -1;
  Shape shape;  ///< the target's, with the length of the list on `axis`
  Access values;
};

std::optional<Rows> rows_of(const Node& update, const Shape& values) {
  const Region& region = update.as<Update>()->region;
  const auto rank = static_cast<int>(values.size());
  if (region.extents.size() != 1) return std::nullopt;
  Rows rows{.shape = update.shape, .values = {Coordinates(rank)}};
  Shape listed = values;
  for (int axis = 0; axis < std::ssize(update.shape); ++axis) {
    const int variable = region.at[axis].as_variable();
    if (update.shape[axis] == 1) continue;
    if (variable < 0 || region.at[axis].end() != update.shape[axis]) return std::nullopt;
    if (variable == rank) {
      rows.axis = axis;
    } else {
      rows.values.coordinates[variable] = Index::variable(axis, std::exchange(listed[variable], 1));
    }
  }
  if (rows.axis < 0) return std::nullopt;
  rows.shape[rows.axis] = element_count(listed);
  const Coordinates in_list = unflatten(axes_of(rows.shape)[rows.axis], listed);
  for (int axis = 0; axis < rank; ++axis) {
    if (listed[axis] != 1) rows.values.coordinates[axis] = in_list[axis];
  }
  return rows;
}

/// Of several writes to one element, the last wins, as on the CPU.
Value scattered(Value x, Value given, Value positions, const Rows& rows, std::optional<Reducer> reducer) {
  const int axis = rows.axis;
  Shape pairs = x.shape();
  pairs.insert(pairs.begin() + axis + 1, rows.shape[axis]);
  Coordinates by_write = axes_of(pairs);
  by_write.erase(by_write.begin() + axis);
  const auto paired = [&](Value operand) { return operand.viewed(pairs, rows.values.at(by_write)); };
  const auto along = [&](int which) { return x.sibling(x.builder().iota(axes_of(pairs)[which], pairs)); };
  const auto over_writes = [&](Reducer how, Value terms) {
    return (rows.shape[axis] == 1 ? terms : terms.reduced(how, {axis + 1})).reshaped(x.shape());
  };
  const Value hits = equal(paired(positions), along(axis));
  if (reducer) {
    const Value terms = where(hits, paired(given).widened(), identity_of(*reducer, compute_type(x.dtype())));
    const Op op = reducer == Reducer::Sum ? Op::Add : (reducer == Reducer::Max ? Op::Max : Op::Min);
    return map(op, x.widened(), over_writes(*reducer, terms)).to(x.dtype());
  }
  const Value values = given.viewed(rows.shape, rows.values);
  if (rows.shape[axis] == 1) return where(over_writes(Reducer::Max, hits), values, x);
  if (const Fill* fill = values.node().as<Fill>()) {
    const Scalar number = fill->value;
    return where(over_writes(Reducer::Max, hits), number, x);
  }
  const Value last = over_writes(Reducer::Max, where(hits, along(axis + 1).to(DType::Int32), -1));
  return where(less(last, 0), x, gather(values, axis, map(Op::Max, last, 0)));
}

}  // namespace

std::optional<Extent> overlay_tests(const Graph& graph, NodeId update) {
  const Node& node = graph[update];
  const Shape& values = graph[node.operands[0]].shape;
  if (node.operands.size() == 2) return inverse_of(node, values) ? std::optional<Extent>(1) : std::nullopt;
  const std::optional<Rows> rows = rows_of(node, values);
  return rows ? std::optional(rows->shape[rows->axis]) : std::nullopt;
}

Value overlay(Builder& builder, const Node& update) {
  const Value values(builder, update.operands[0]);
  const Value x(builder, update.operands[1]);
  if (update.operands.size() > 2) {
    return scattered(x, values, x.sibling(update.operands[2]), rows_of(update, values.shape()).value_or(Rows{}),
                     update.as<Update>()->region.reducer);
  }
  const auto [shape, access] = inverse_of(update, values.shape()).value_or(std::pair<Shape, Access>{});
  std::optional<Value> covered;
  for (const Bound& bound : access.bounds)
    covered = covered ? *covered & holds(builder, bound, shape) : holds(builder, bound, shape);
  const Value spread = values.viewed(shape, access);
  return (covered ? where(*covered, spread, x.reshaped(shape)) : spread).reshaped(update.shape);
}

}  // namespace kw
