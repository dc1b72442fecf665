#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kw {

struct CsvRow {
  int line = 0;  ///< on which it starts
  std::vector<std::string> cells;
  bool is_unclosed = false;  ///< the text ends inside its last cell's quotes
};

/// Blank lines give no row.
std::vector<CsvRow> csv_rows(std::string_view text, char separator, int first_line = 1);

/// Takes a line, with its end, off the front of `text`.
std::string_view take_line(std::string_view& text);

}  // namespace kw
