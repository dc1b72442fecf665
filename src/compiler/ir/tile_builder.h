#pragma once

#include <map>
#include <set>

#include "compiler/ir/tile.h"

namespace kw::tile {

/// Writes a tile program. Equal statements are written once, each in the outermost loop that can hold it.
class Builder {
 public:
  Builder() : scopes_(1) {}

  const ValueInfo& operator[](Value value) const { return program_.values[value]; }
  /// Names a value that has no name yet.
  Value name(Value value, const std::string& name);
  int buffer(Buffer buffer);

  Index program_id(Extent grid);
  Value given(Given given, DType dtype, const FixedShape& shape = {}) {
    return add(std::move(given), {}, dtype, shape);
  }
  /// 0 to size - 1 along `axis` of a tile of rank `rank`.
  Index lanes(int64_t size, int axis, int rank, const std::string& name);
  bool is_lanes(Value value) const { return lanes_.contains(value); }
  /// A value known to lie in [0, extent), for use in indices.
  static Index as_index(Value value, Extent extent) { return Index::variable(value, extent); }
  /// `index`, which is never negative, under a name of its own.
  Index named(const Index& index, const std::string& name);
  Value affine(const Index& index);
  /// Nothing if the bounds always hold.
  std::optional<Value> holds(const std::vector<Bound>& bounds);

  Value constant(Scalar value, DType dtype, FixedShape shape = {});
  /// A scalar of an integer dtype.
  Value number(Extent value, DType dtype = DType::Int32);
  Value constant_like(Value like, Scalar value) { return constant(value, compute_type((*this)[like].dtype)); }
  /// Half-precision operands are widened to float32 first.
  Value apply(Op op, std::vector<Value> operands);
  Value cast(Value value, DType dtype);
  Value bitcast(Value value, DType dtype);
  /// `value` where the mask is set, or everywhere if there is none, else `fill`.
  Value masked(std::optional<Value> mask, Value value, Scalar fill);
  Value load(int buffer, const Coordinates& at, const std::vector<Bound>& bounds, Scalar fill = int64_t{0},
             Reuse reuse = Reuse::Unknown);
  void store(int buffer, const Coordinates& at, const std::vector<Bound>& bounds, Value value);
  /// A store at positions that were computed, where `mask` is set. With a reducer each lane of `value` counts, in each
  /// turn of the open loops.
  void scatter(int buffer, const Coordinates& at, Value mask, Value value, std::optional<Reducer> reducer);
  /// At the end of the innermost loop so far. A load stays behind it only if it depends on that loop's counter.
  void barrier() { innermost().body.push_back({Barrier{}}); }
  void assert_in_range(Value holds) { add(Assert{}, {holds}, DType::Bool, {}); }
  Value dot(Value a, Value b, std::optional<Value> addend, Precision precision, bool in_thirds = false);
  Value rounded_add(Value a, Value b);
  Value fold(Reducer reducer, Value value, int axis);
  Value prefix(Reducer reducer, Value value, int axis);
  Value largest(Value keys, int64_t count);
  Value reshape(Value value, FixedShape shape);
  Value permute(Value value, const std::vector<int>& order);
  /// To at least `shape`: axes that `value` already has stay.
  Value broadcast(Value value, const FixedShape& shape);

  struct LoopOptions {
    int unroll = 1;
    bool may_not_run = false;  ///< nothing is moved out of it
  };
  /// Opens a loop of `count` iterations, at most `extent`, and returns its counter.
  Index open_loop(Value count, Extent extent, const std::string& name, LoopOptions options);
  /// Adds a carried value to the innermost loop. `initial` is defined outside it.
  Value carry(Value initial, const std::string& name);
  void set_next(Value current, Value next);
  /// Returns the last values, in the order of the calls to carry.
  std::vector<Value> close_loop();

  /// The program without the statements that neither a store nor one of `results` needs.
  Program finish(const std::vector<Value>& results = {}) &&;

 private:
  struct Scope {
    Statement loop{Loop{}};  ///< the outermost scope uses only its body
    std::map<std::string, Value> known;
    bool may_not_run = false;
  };

  Value new_value(ValueInfo info, size_t depth);
  Value add(Instruction instruction, std::vector<Value> operands, DType dtype, FixedShape shape);
  FixedShape joint_shape(const std::vector<Value>& values) const;
  /// The same index, with each quotient and remainder as a value of its own.
  Index linear(const Index& index);
  bool is_constant(Value value, double number) const;
  Loop& innermost() { return std::get<Loop>(scopes_.back().loop.instruction); }

  Program program_;
  std::vector<Scope> scopes_;
  std::vector<size_t> depths_;
  std::map<Value, Scalar> constants_;
  std::set<Value> lanes_;
  std::map<Value, Value> widened_from_;  ///< each int64 that is a cast of an int32
};

}  // namespace kw::tile
