#pragma once

#include <map>

#include "compiler/targets/pallas/sources.h"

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

/// An access of consecutive positions on each axis of its buffer, once that is reshaped to `shape`.
struct Box {
  FixedShape shape;
  Coordinates starts;
  std::vector<int> tile_axes;  ///< the one that runs along each axis, or -1
  bool is_clipped = true;      ///< its mask, if it has one, leaves out just what lies past the ends of `shape`
};

std::optional<Box> find_box(const Sources& sources, const tile::Statement& access);

}  // namespace kw
