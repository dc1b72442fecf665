#pragma once

#include "compiler/ir/tile_builder.h"

// Triton-Ascend honours a mask only if it cuts a box, `start + lane < limit`, from strided addresses. Under any other
// mask it reads all the addresses and selects afterwards, and it stores to strided ones by reading the whole tile and
// writing it back. The first can fault and the second races with other cores, so these functions ask for neither.
namespace kw {

/// As Builder::load, from a buffer of this shape.
tile::Value load_box(tile::Builder& builder, int buffer, const Shape& shape, const Coordinates& at,
                     const std::vector<Bound>& bounds, Scalar fill);

/// As Builder::store.
void store_box(tile::Builder& builder, int buffer, const Shape& shape, const Coordinates& at,
               const std::vector<Bound>& bounds, tile::Value value);

}  // namespace kw
