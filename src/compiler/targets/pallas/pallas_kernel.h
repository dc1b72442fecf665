#pragma once

#include "compiler/targets/pallas/pallas_blocks.h"
#include "compiler/targets/pallas/pallas_ops.h"

namespace kw {

/// The body of a kernel for Pallas's Triton back end, which finds buffer i of the program in `refs[i]`.
/// `identifiers` has the refs' names already.
std::string pallas_kernel_body(const tile::Program& program, const BlockViews& views,
                               const std::vector<std::string>& refs, Identifiers identifiers,
                               const PallasDialect& dialect);

}  // namespace kw
