#include "data/text_diff.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kw {

namespace {

using Lines = std::vector<std::string_view>;

constexpr size_t kContext = 3;
/// Past this, all between the first and the last change is shown as replaced.
constexpr size_t kMostCells = 4'000'000;

struct Edit {
  char sign;
  std::string_view line;
};

Lines lines_of(std::string_view text) {
  Lines lines;
  for (; !text.empty(); text.remove_prefix(lines.back().size())) {
    lines.push_back(text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1));
  }
  return lines;
}

/// By the longest common subsequence of what lies between the common start and the common end.
std::vector<Edit> edits_between(const Lines& before, const Lines& after) {
  const size_t start = std::mismatch(before.begin(), before.end(), after.begin(), after.end()).first - before.begin();
  const size_t end = std::mismatch(before.rbegin(), before.rend() - start, after.rbegin(), after.rend() - start).first -
                     before.rbegin();
  const size_t rows = before.size() - start - end;
  const size_t columns = after.size() - start - end;
  const bool is_small = rows * columns <= kMostCells;
  std::vector<int32_t> table(is_small ? (rows + 1) * (columns + 1) : 0);
  const auto common = [&](size_t i, size_t j) -> int32_t& { return table[i * (columns + 1) + j]; };
  for (size_t i = is_small ? rows : 0; i-- > 0;) {
    for (size_t j = columns; j-- > 0;) {
      common(i, j) = before[start + i] == after[start + j] ? common(i + 1, j + 1) + 1
                                                           : std::max(common(i + 1, j), common(i, j + 1));
    }
  }
  std::vector<Edit> edits;
  for (size_t i = 0; i < start; ++i) edits.push_back({' ', before[i]});
  for (size_t i = 0, j = 0; i < rows || j < columns;) {
    if (is_small && i < rows && j < columns && before[start + i] == after[start + j]) {
      edits.push_back({' ', before[start + i++]});
      ++j;
    } else if (i < rows && (!is_small || j == columns || common(i + 1, j) >= common(i, j + 1))) {
      edits.push_back({'-', before[start + i++]});
    } else {
      edits.push_back({'+', after[start + j++]});
    }
  }
  for (size_t i = start + rows; i < before.size(); ++i) edits.push_back({' ', before[i]});
  return edits;
}

}  // namespace

std::string unified_diff(std::string_view before, std::string_view after) {
  const std::vector<Edit> edits = edits_between(lines_of(before), lines_of(after));
  std::vector<bool> shown(edits.size());
  for (size_t i = 0; i < edits.size(); ++i) {
    if (edits[i].sign == ' ') continue;
    std::fill(shown.begin() + i - std::min(i, kContext), shown.begin() + std::min(edits.size(), i + kContext + 1),
              true);
  }
  std::string text;
  size_t old_line = 0;
  size_t new_line = 0;
  for (size_t i = 0; i < edits.size();) {
    const size_t old_start = old_line;
    const size_t new_start = new_line;
    const bool is_shown = shown[i];
    std::string hunk;
    for (; i < edits.size() && shown[i] == is_shown; ++i) {
      const auto& [sign, line] = edits[i];
      old_line += sign != '+' ? 1 : 0;
      new_line += sign != '-' ? 1 : 0;
      hunk += fmt::format("{}{}{}", sign, line, line.ends_with('\n') ? "" : "\n\\ No newline at end of file\n");
    }
    const auto range = [](size_t start, size_t end) {
      return fmt::format("{},{}", start + (end > start), end - start);
    };
    if (is_shown)
      text += fmt::format("@@ -{} +{} @@\n{}", range(old_start, old_line), range(new_start, new_line), hunk);
  }
  return text.empty() ? "" : "--- before.py\n+++ after.py\n" + text;
}

}  // namespace kw
