#pragma once

#include "compiler/ir/tile.h"

namespace kw {

/// Attention for a few queries is split over its keys. Each part leaves its peak score, the sum of its weights below
/// that peak, and its weighted values, in `partials` with the parts on their first axis. This graph reads them as its
/// first three nodes, and ends in what `attention` gives.
Graph merged_key_parts(const Node& attention, const std::vector<tile::Buffer>& partials);

}  // namespace kw
