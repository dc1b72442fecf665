#pragma once

#include "compiler/targets/pallas/pallas_blocks.h"

/// Kernels for Pallas's Mosaic GPU back end. There a program is one warpgroup of 128 threads, or two, and each value
/// says how those hold it.
namespace kw::mosaic {

/// A load that TMA makes, into shared memory, for a dot alone.
struct Window {
  const tile::Statement* load = nullptr;
  Box box;  ///< its starts read nothing that the loop computes
};

/// A loop of nothing but dots of windows, which can therefore be copied some steps ahead.
struct Pipeline {
  std::vector<Window> windows;
  int64_t swizzle = 0;  ///< the bytes in a row of the tiles that shared memory is cut into
  int64_t stages = 0;
};

std::optional<Pipeline> find_pipeline(const Sources& sources, const tile::Statement& statement);

/// The swizzle with which TMA could store a tile of this shape to the box, which has its axes in the same order.
std::optional<int64_t> swizzle_for_store(const Box& box, const FixedShape& shape, DType dtype);

/// Whether every value of `index` is a multiple.
bool is_aligned(const Index& index, int64_t to);

}  // namespace kw::mosaic
