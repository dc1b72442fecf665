#include "syntax/text_edits.h"

#include <fmt/core.h>

#include <algorithm>

#include "syntax/python_forms.h"

namespace kw {

TextEdit setting_keyword(PythonNode call, std::string_view keyword, std::string_view value) {
  if (const PythonNode old = argument_of(call, keyword)) return replacing(old, value);
  const std::vector<PythonNode> tokens = call.tokens();
  const PythonNode last = tokens.at(tokens.size() - 2);
  return inserting(last.end(), fmt::format("{}{}={}", last.is(",") ? " " : last.is("(") ? "" : ", ", keyword, value));
}

std::string edited(std::string_view source, TextEdits edits) {
  std::stable_sort(edits.begin(), edits.end(), [](const auto& a, const auto& b) { return a.begin < b.begin; });
  std::string text;
  size_t copied = 0;
  for (const TextEdit& edit : edits) {
    if (edit.begin < copied) continue;
    text.append(source.substr(copied, edit.begin - copied)).append(edit.text);
    copied = edit.end;
  }
  return text.append(source.substr(copied));
}

}  // namespace kw
