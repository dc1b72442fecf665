#pragma once

#include <map>

#include "compiler/targets/pallas/pallas_ops.h"
#include "compiler/tiler/launches.h"

namespace kw::mosaic {

/// Adds a kernel to `kernels`, and returns the statement that calls it. `shapes` are those that the calling function's
/// arrays have by now.
std::string launch_lines(const Launch& launch, const std::string& name, std::map<std::string, FixedShape>& shapes,
                         std::string& kernels, const PallasDialect& dialect);

}  // namespace kw::mosaic
