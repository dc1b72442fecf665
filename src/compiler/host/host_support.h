#pragma once

#include <set>
#include <string>
#include <vector>

namespace kw {

/// What a file needs of `python/kernelwright/host`.
struct HostSupport {
  std::string imports;
  std::string definitions;  ///< each after two blank lines
};

/// The definitions of these names, and of all that those read. A name that the host does not define is left out.
HostSupport host_support(const std::set<std::string>& names);

/// Every name that such a definition or its imports may bind.
const std::vector<std::string>& host_names();

/// These lines of imports, each once: Python's own library first, and then the others.
std::string merged_imports(const std::string& lines);

}  // namespace kw
