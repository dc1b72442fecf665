#pragma once

#include "compiler/ir/tile_builder.h"

namespace kw {

/// What a reduction knows so far, lane by lane: one value for the plain reducers, (value, position) for ArgMax and
/// ArgMin, (mean, squared deviations, count) for Moments, (maximum, sum of exp(x - maximum)) for Softmax.
using State = std::vector<tile::Value>;

/// What merges two values of Sum, Product, Max or Min.
Op op_of(Reducer reducer);

/// One reducer's arithmetic, as tile statements.
class Accumulator {
 public:
  Accumulator(tile::Builder& builder, Reducer reducer) : b_(builder), reducer_(reducer) {}

  /// Names for the parts of a state.
  std::vector<std::string> names() const;
  /// The state of single elements. Only the arg-reducers use their position.
  State of_elements(tile::Value value, const Index& position) const;
  /// The state of no elements, with the shapes and dtypes of `like`.
  State empty(const State& like) const;
  /// `state` where the mask is set, and the empty state elsewhere.
  State masked(std::optional<tile::Value> mask, State state) const;
  State merge(const State& a, const State& b) const;
  /// Merges all lanes along the axes on which `extents` is more than one.
  State fold(const State& state, const FixedShape& extents) const;
  /// The reducer's tensor or pair.
  State results(const State& state) const;

 private:
  Scalar identity(size_t part, DType dtype) const;
  tile::Value fold_part(Reducer reducer, tile::Value value, const FixedShape& extents) const;
  tile::Value finite_or_zero(tile::Value value) const;
  tile::Value at_least_one(tile::Value count) const;

  tile::Builder& b_;
  Reducer reducer_;
};

}  // namespace kw
