#pragma once

#include <map>

#include "compiler/ir/tile.h"

namespace kw {

/// An offset as the start of an aligned run of `width` elements, and each lane's place in that run.
struct Run {
  Index start;
  Index place;
  int64_t width = 1;
};

/// How the values of a tile program differ along its first axis, whose positions one thread holds: its lanes.
class LaneAnalysis {
 public:
  /// The program has no loop.
  LaneAnalysis(const tile::Program& program, int64_t lanes);

  const tile::Statement& statement_of(tile::Value value) const { return *statements_.at(value); }
  /// The longest aligned runs of lanes within which it is the same.
  int64_t uniform_lanes(tile::Value value) const { return widths_.at(value); }
  bool varies(tile::Value value) const { return uniform_lanes(value) < lanes_; }
  /// An integer's value in the first lane.
  Index in_first_lane(tile::Value value) const { return at(expanded(value), 0); }
  Index in_first_lane(const Index& index) const { return at(expanded(index), 0); }

  /// The one vector that holds all the lanes' elements, if there is one.
  std::optional<Run> run_of(const Index& offset) const;
  /// How many neighbouring lanes fill an aligned vector, in order.
  int64_t vector_lanes(const Index& offset) const;

 private:
  /// In terms of the lane itself, and of run-time sizes.
  Index expanded(const Index& index) const;
  Index expanded(tile::Value value) const { return expanded(Index::variable(value, Extent::unbounded())); }
  Index at(const Index& index, int64_t lane) const;
  /// Whether the lanes of each aligned run of `count` differ by constants, and fall in one aligned run of `width`.
  bool stays_within(const Index& index, int64_t count, int64_t width) const;
  int64_t width_of(const tile::Statement& statement, const tile::Program& program) const;

  int64_t lanes_;
  tile::Value lane_ = -1;
  std::map<tile::Value, const tile::Statement*> statements_;
  std::map<tile::Value, int64_t> widths_;
  std::map<tile::Value, Index> definitions_;
};

}  // namespace kw
