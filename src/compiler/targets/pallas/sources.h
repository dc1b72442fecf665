#pragma once

#include <set>

#include "compiler/ir/tile.h"

namespace kw {

/// The statement that each value of a tile program comes from.
class Sources {
 public:
  explicit Sources(const tile::Program& of);

  /// Null for a carried value.
  const tile::Statement* of(tile::Value value) const { return statements_[value]; }

  template <class T>
  const T* as(tile::Value value) const {
    return of(value) != nullptr ? of(value)->as<T>() : nullptr;
  }

  /// With named sums written out, and quotients and remainders too if `divisions`.
  Index expanded(const Index& index, bool divisions) const;
  /// The tests that `mask` is the conjunction of.
  std::vector<tile::Value> conditions(tile::Value mask) const;
  std::set<size_t> stored_buffers() const;

  const tile::Program& program;
  std::vector<const tile::Statement*> statements;  ///< in order, with those inside loops
  std::vector<const tile::Statement*> accesses;    ///< the loads and stores among them

 private:
  void survey(const std::vector<tile::Statement>& body);

  std::vector<const tile::Statement*> statements_;
};

int buffer_of(const tile::Statement& access);
const Index& offset_of(const tile::Statement& access);
std::optional<tile::Value> mask_of(const tile::Statement& access);
/// The shape that a store's offsets, value and mask broadcast to, or a load's result.
FixedShape access_shape(const tile::Program& program, const tile::Statement& access);
/// The axis that a shape of lanes is longer than one on.
int long_axis(const FixedShape& shape);

}  // namespace kw
