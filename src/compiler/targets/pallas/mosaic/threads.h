#pragma once

#include "compiler/targets/pallas/mosaic/placing.h"
#include "compiler/targets/pallas/sources.h"

namespace kw::mosaic {

/// How many elements along `axis`, up to `most`, an access can move at once: they are neighbours in memory, start at a
/// multiple of their number, and share their mask.
int64_t run_of(const Sources& sources, const tile::Statement& access, int axis, int64_t most);

/// The most that one instruction moves.
int64_t longest_run(DType dtype);

/// Of the tiles of this rank, the axis along which most bytes lie next to each other in memory.
int most_contiguous_axis(const Sources& sources, size_t rank);

/// Whether a tile's first two elements along `axis` are neighbours in memory, as most then are.
bool starts_contiguous(const Sources& sources, const tile::Statement& access, int axis);

/// Of a store of sums as wgmma leaves them, whether another layout would have a warp fill more of each sector.
bool writes_parts_of_sectors(const Sources& sources, const tile::Statement& store);

/// Spreads each layout over the threads, so that a warp's accesses are whole vectors and whole sectors.
void choose_threads(Placed& placed);

/// The layout of a load's or a store's tile, or -1 for a scalar.
int layout_of(const Placed& placed, const tile::Statement& access);

}  // namespace kw::mosaic
