#pragma once

#include "compiler/ir/tile.h"
#include "hardware/chip.h"

namespace kw {

/// The bytes that one program takes of each of an NPU core's buffers.
struct NpuFootprint {
  int64_t unified = 0;
  int64_t l1 = 0;
  int64_t l0c = 0;

  bool fits(const NpuLimits& limits) const {
    return unified <= limits.unified_buffer_bytes && l1 <= limits.l1_bytes && l0c <= limits.l0c_bytes;
  }
};

/// The makers' compiler plans the buffers, and refuses a kernel that overflows one. This errs on the high side of what
/// it plans: every tile that moves is held twice and shares its place with no other, and the rest are held while they
/// live. Strided addresses and their masks take no room, since they become the parameters of a transfer.
NpuFootprint npu_footprint(const tile::Program& program, const NpuLimits& limits);

bool has_dot(const tile::Program& program);

}  // namespace kw
