#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "syntax/python_tree.h"

namespace kw {

struct TextEdit {
  size_t begin = 0;
  size_t end = 0;
  std::string text;

  auto operator<=>(const TextEdit&) const = default;
};

using TextEdits = std::vector<TextEdit>;

inline TextEdit replacing(PythonNode node, std::string_view text) {
  return {node.begin(), node.end(), std::string(text)};
}
inline TextEdit inserting(size_t at, std::string_view text) { return {at, at, std::string(text)}; }
inline TextEdit replacing_lines(PythonNode node, std::string_view text) {
  return {node.lines_begin(), node.lines_begin() + node.lines().size(), std::string(text)};
}

/// Sets an argument of a call by its keyword, after the others if it has none.
TextEdit setting_keyword(PythonNode call, std::string_view keyword, std::string_view value);

/// The edits may come in any order. One that begins inside another is left out.
std::string edited(std::string_view source, TextEdits edits);

}  // namespace kw
