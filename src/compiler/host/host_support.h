#pragma once

#include <string>
#include <vector>

namespace kw {

/// What a file's host code needs of `python/kernelwright/host`: the definitions that it uses, directly or not.
struct HostSupport {
  std::string imports;
  std::string decorators;   ///< which must come before the code
  std::string definitions;  ///< which are only called, and may follow it
};

HostSupport host_support(const std::string& code);

/// Every name that such a definition or its imports may bind.
const std::vector<std::string>& host_names();

/// These lines of imports, each once: Python's own library first, and then the others.
std::string merged_imports(const std::string& lines);

}  // namespace kw
