#include "base/csv_rows.h"

#include <csv.h>

#include <algorithm>
#include <memory>
#include <utility>

namespace kw {

namespace {

struct Reading {
  std::vector<CsvRow> rows;
  CsvRow row;
};

void end_cell(void* bytes, size_t size, void* reading) {
  static_cast<Reading*>(reading)->row.cells.emplace_back(std::string_view(static_cast<const char*>(bytes), size));
}

void end_row(int /*terminator*/, void* data) {
  auto* reading = static_cast<Reading*>(data);
  reading->rows.push_back(std::exchange(reading->row, {}));
}

}  // namespace

std::string_view take_line(std::string_view& text) {
  const size_t end = std::min(text.find_first_of("\r\n"), text.size());
  const std::string_view line = text.substr(0, end + (text.substr(end, 2) == "\r\n" ? 2 : 1));
  text.remove_prefix(line.size());
  return line;
}

std::vector<CsvRow> csv_rows(std::string_view text, char separator, int first_line) {
  csv_parser parser{};
  csv_init(&parser, 0);
  const std::unique_ptr<csv_parser, void (*)(csv_parser*)> owner(&parser, csv_free);
  csv_set_delim(&parser, separator);
  Reading reading;
  for (int number = first_line; !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    if (reading.row.line == 0 && line.find_first_not_of(" \r\n") != std::string_view::npos) reading.row.line = number;
    csv_parse(&parser, line.data(), line.size(), end_cell, end_row, &reading);
  }
  csv_set_opts(&parser, CSV_STRICT | CSV_STRICT_FINI);
  if (csv_fini(&parser, end_cell, end_row, &reading) != 0) {
    reading.row.is_unclosed = true;
    end_row(0, &reading);
  }
  return reading.rows;
}

}  // namespace kw
