#pragma once

#include <set>

#include "compiler/ir/tile.h"

namespace kw {

/// The loop over dots that a program is built around, or null.
const tile::Statement* dot_loop_of(const tile::Program& program);

/// The bytes that one turn of a program's loop over dots loads. Zero if it has no such loop.
int64_t bytes_in_a_step(const tile::Program& program);

/// Statements that bring the first steps' tiles of large buffers into the L2 cache: loads without a result, and
/// their lanes, which are added to the program's values. They read only `known` values.
std::vector<tile::Statement> prefetches(tile::Program& program, const std::set<tile::Value>& known);

}  // namespace kw
