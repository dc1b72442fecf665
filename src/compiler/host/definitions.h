#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace kw {

/// A top-level statement of a Python file that emitted files copy from, as `embed_definitions` in CMake lists it.
struct Definition {
  std::string name;
  std::string text;
  std::vector<std::string> reads;
  bool is_import = false;
};

using Definitions = std::vector<Definition>;

struct CopiedPython {
  std::string imports;
  std::string definitions;  ///< each after two blank lines
};

/// The definitions of these names, and of all that those read. A name that the table lacks is left out.
CopiedPython definitions_of(const std::set<std::string>& names, const Definitions& table);

/// The same for the names that `code` has outside its docstrings, other than as attributes.
CopiedPython definitions_in(std::string_view code, const Definitions& table);

}  // namespace kw
