#pragma once

#include "compiler/targets/pallas/mosaic/placing.h"
#include "compiler/targets/pallas/mosaic/windows.h"

namespace kw::mosaic {

/// The axes that a tile is longer than one on, which are those of its array.
FixedShape axes_in(const FixedShape& shape);

/// The accesses that are slices of a ref, which Pallas can say. The others go by offsets.
struct Slicing {
  Slicing(const Placed& placed, const Sources& sources);

  std::map<const tile::Statement*, Pipeline> pipelines;
  std::map<const tile::Statement*, Box> boxes;
  std::map<const tile::Statement*, int64_t> swizzles;  ///< of the stores that TMA makes
  std::map<int, FixedShape> shapes;                    ///< of the buffers that are sliced
};

}  // namespace kw::mosaic
