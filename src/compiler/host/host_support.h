#pragma once

#include "compiler/host/definitions.h"

namespace kw {

/// What these names need of `python/kernelwright/host`.
CopiedPython host_support(const std::set<std::string>& names);

/// Every name that such a definition or its imports may bind.
const std::vector<std::string>& host_names();

/// These lines of imports, each once: Python's own library first, and then the others.
std::string merged_imports(const std::string& lines);

}  // namespace kw
