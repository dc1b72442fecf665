#pragma once

#include <set>
#include <string>
#include <string_view>

// What can be told of Python text that need not parse, without running a Python.
namespace kw {

struct GlobalNames {
  std::set<std::string> defined;
  std::set<std::string> definitions;  ///< those of `defined` that are functions or classes
  std::set<std::string> used;         ///< read in a statement that does not bind them; built-ins too
  bool has_ellipsis = false;          ///< `...` stands for a part that was left out
};

GlobalNames global_names(std::string_view code);

}  // namespace kw
