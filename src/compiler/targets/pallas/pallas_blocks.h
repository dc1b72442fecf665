#pragma once

#include <map>

#include "compiler/ir/tile.h"

namespace kw {

/// How a kernel sees one buffer: reshaped to `shape`, and one block of that in each program.
struct BlockView {
  FixedShape shape;
  FixedShape block;   ///< 0 on an axis that is dropped; empty if the buffer is flat, whole, and read by offsets
  Coordinates index;  ///< of the block, over the program's number
};

/// A load or store of consecutive positions on each axis of a block that is not dropped.
struct Slices {
  Coordinates starts;
  FixedShape sizes;  ///< 0 on an axis that is indexed by one position
  FixedShape block;
  bool is_transposed = false;  ///< the tile has its two axes the other way round
};

struct BlockViews {
  std::vector<BlockView> of_buffer;
  std::map<const tile::Statement*, Slices> of_access;
};

/// Finds the buffers that a tile program's offsets read and write as blocks, and what part of each block's origin
/// depends on the program alone and so belongs in a block spec.
BlockViews find_block_views(const tile::Program& program);

/// The shape that a store's offsets, value and mask broadcast to, or a load's result.
FixedShape access_shape(const tile::Program& program, const tile::Statement& access);

}  // namespace kw
