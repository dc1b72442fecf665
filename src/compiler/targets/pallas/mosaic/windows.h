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

/// The shared memory that a loop's operands are copied to.
struct Buffers {
  int64_t swizzle = 0;  ///< the bytes in a row of the tiles that it is cut into
  int64_t stages = 0;
};

/// A loop of nothing but dots of windows, which can therefore be copied some steps ahead.
struct Pipeline {
  std::vector<Window> windows;
  Buffers buffers;
};

std::optional<Pipeline> find_pipeline(const Sources& sources, const tile::Statement& statement);

/// Such a loop whose operands are no boxes, as a convolution's are not, but lie in aligned runs. Each thread has some
/// of those copied (`cp.async`), so they do not pass through its registers either.
struct Gathering {
  std::vector<std::pair<const tile::Statement*, int>> operands;  ///< each load, and the axis of its runs
  Buffers buffers;
};

std::optional<Gathering> find_gathering(const Sources& sources, const tile::Statement& statement);

/// The swizzle with which TMA could store a tile of this shape to the box, which has its axes in the same order.
std::optional<int64_t> swizzle_for_store(const Box& box, const FixedShape& shape, DType dtype);

/// Whether every value of `index` is a multiple.
bool is_aligned(const Index& index, int64_t to);

}  // namespace kw::mosaic
