#pragma once

#include <set>

#include "compiler/host/program.h"

namespace kw::host {

/// The table that a Watch reads.
inline constexpr std::string_view kTableName = "BUILT_FOR";

struct Python {
  std::string code;             ///< each function after two blank lines, and before those that only it calls
  std::set<std::string> names;  ///< that it reads and does not define
};

/// Verifies the program first.
Python to_python(const Program& program);

}  // namespace kw::host
