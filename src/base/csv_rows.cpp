#include "base/csv_rows.h"

#include <algorithm>

namespace kw {

namespace {

/// Where the cell at the front of `text` ends. A quote opens only at a cell's start, and closes only at its end.
size_t end_of_quoted(std::string_view text, std::string_view blanks, std::string_view ends) {
  for (size_t quote = text.find('"', 1); quote != std::string_view::npos; quote = text.find('"', quote + 1)) {
    const size_t next = text.find_first_not_of(blanks, quote + 1);
    if (next == std::string_view::npos || ends.find(text[next]) != std::string_view::npos) return quote;
    if (text[quote + 1] == '"') ++quote;
  }
  return std::string_view::npos;
}

/// Moves a cell from the front of `text` to `row`, without the blanks around it.
void take_cell(std::string_view& text, char separator, CsvRow& row) {
  const std::string ends = {separator, '\r', '\n'};
  const std::string_view blanks = separator == '\t' ? " " : " \t";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  std::string& cell = row.cells.emplace_back();
  size_t end = 0;
  if (text.starts_with('"')) {
    end = end_of_quoted(text, blanks, ends);
    row.is_unclosed = end == std::string_view::npos;
    for (size_t i = 1; i < std::min(end, text.size()); i += text.substr(i, 2) == "\"\"" ? 2 : 1) cell += text[i];
  } else {
    cell = text.substr(0, text.find_first_of(ends));
    cell.erase(cell.find_last_not_of(blanks) + 1);
  }
  text.remove_prefix(std::min(text.find_first_of(ends, end), text.size()));
}

}  // namespace

std::string_view take_line(std::string_view& text) {
  const size_t end = std::min(text.find_first_of("\r\n"), text.size());
  const std::string_view line = text.substr(0, end + (text.substr(end, 2) == "\r\n" ? 2 : 1));
  text.remove_prefix(line.size());
  return line;
}

std::vector<CsvRow> csv_rows(std::string_view text, char separator, int first_line) {
  std::vector<CsvRow> rows;
  for (int number = first_line; !text.empty();) {
    const std::string_view start = text;
    CsvRow row{.line = number};
    for (take_cell(text, separator, row); text.starts_with(separator); take_cell(text, separator, row)) {
      text.remove_prefix(1);
    }
    take_line(text);
    std::string_view lines = start.substr(0, start.size() - text.size());
    if (lines.find(separator) != std::string_view::npos || lines.find_first_not_of(" \t\r\n") != std::string_view::npos)
      rows.push_back(row);
    for (; !lines.empty(); take_line(lines)) ++number;
  }
  return rows;
}

}  // namespace kw
