#include "judge/diagnose/profile_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/error.h"

namespace kw {
namespace {

constexpr size_t npos = std::string::npos;
constexpr size_t kLongestHeader = size_t{1} << 20;

/// msprof pads some cells with tabs, and quotes others twice.
std::string trimmed(const std::string& cell) {
  constexpr const char* padding = " \t\r\n\"";
  const size_t start = cell.find_first_not_of(padding);
  return start == npos ? "" : cell.substr(start, cell.find_last_not_of(padding) + 1 - start);
}

/// Spaces and apostrophes only ever group digits.
std::string without_spacing(std::string cell) {
  for (const std::string_view space : {"\u00A0", "\u202F", "\u2009", "\u2019", " ", "'", "\xA0"}) {
    for (size_t at = 0; (at = cell.find(space, at)) != npos;) cell.erase(at, space.size());
  }
  return cell;
}

/// Nothing unless it is a number with this decimal mark, in which the other mark groups thousands if it is there.
std::optional<double> number_in(const std::string& cell, char decimal_mark) {
  constexpr size_t kLongest = 64;
  std::string digits = cell.size() > kLongest ? "" : without_spacing(cell);
  if (digits.ends_with('%')) digits.pop_back();
  const char grouping = decimal_mark == '.' ? ',' : '.';
  const size_t whole = std::min(digits.find_first_of(std::string{decimal_mark, 'e', 'E'}), digits.size());
  if (const size_t last = digits.rfind(grouping); last != npos) {
    if (last + 4 != whole || digits.find(grouping) > 3 || digits[0] == '0') return std::nullopt;
    std::erase(digits, grouping);
  }
  std::replace(digits.begin(), digits.end(), decimal_mark, '.');
  double value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
}

bool is_absent(const std::string& cell) {
  const std::string key = ProfileTable::key_of(cell);
  return cell.empty() || cell == "-" || key == "na" || key == "n_a" || key == "nan" || key == "null" || key == "none";
}

}  // namespace

std::string ProfileTable::key_of(std::string_view title) {
  std::string key;
  for (const unsigned char c : title) {
    if (std::isalnum(c) != 0) {
      key += static_cast<char>(std::tolower(c));
    } else if (!key.empty() && key.back() != '_') {
      key += '_';
    }
  }
  return key.substr(0, key.find_last_not_of('_') + 1);
}

ProfileTable::ProfileTable(const std::vector<std::string>& titles) {
  for (const std::string& title : titles) {
    columns_.emplace(key_of(title), keys_.size());
    keys_.push_back(key_of(title));
  }
}

std::optional<ProfileTable> ProfileTable::find(std::string_view text, const Layout& layout) {
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    for (const char separator : {',', ';', '\t', '|'}) {
      if (line.size() > kLongestHeader || line.find(separator) == npos) continue;
      const std::vector<CsvRow> header = csv_rows(line, separator);
      if (header.empty()) continue;
      ProfileTable table(header[0].cells);
      if (!layout.is_header(table)) continue;
      table.take_rows(csv_rows(text, separator, number + 1), !text.ends_with('\n') && !text.ends_with('\r'));
      table.settle_decimal_mark(layout, separator);
      return table;
    }
  }
  return std::nullopt;
}

void ProfileTable::take_rows(std::vector<CsvRow> rows, bool ends_mid_line) {
  const auto is_filled = [](const std::string& cell) { return !cell.empty(); };
  const auto is_title = [](const std::string& cell, const std::string& key) { return key_of(cell) == key; };
  size_t fewest_cells = keys_.size();
  for (CsvRow& row : rows) {
    std::vector<std::string>& cells = row.cells;
    if (row.is_unclosed)
      throw UserError(fmt::format("line {}: a quote is never closed; is the file cut off?", row.line));
    std::transform(cells.begin(), cells.end(), cells.begin(), trimmed);
    if (std::count_if(cells.begin(), cells.end(), is_filled) < 2 || cells[0].starts_with("==") ||
        cells[0].starts_with('#') || std::equal(cells.begin(), cells.end(), keys_.begin(), keys_.end(), is_title)) {
      continue;
    }
    const bool is_long =
        cells.size() > keys_.size() && std::any_of(cells.begin() + std::ssize(keys_), cells.end(), is_filled);
    const bool is_cut = &row == &rows.back() && ends_mid_line && cells.size() < fewest_cells && !rows_.empty();
    if (is_long || is_cut) {
      throw UserError(fmt::format("line {} has {} cells, and the header {}; {}", row.line, cells.size(), keys_.size(),
                                  is_cut ? "is the file cut off?" : "a cell with the separator in it needs quotes"));
    }
    fewest_cells = std::min(fewest_cells, cells.size());
    rows_.push_back(std::move(row));
  }
}

/// 50,29 and 0.125 each fit one mark only, and settle it for 1,250, which fits both.
void ProfileTable::settle_decimal_mark(const Layout& layout, char separator) {
  std::string for_point;
  std::string for_comma;
  std::string in_doubt;
  for (const auto& [key, column] : columns_) {
    if (!layout.holds_numbers(key)) continue;
    for (const CsvRow& row : rows_) {
      const std::string cell = text(row, {key});
      const std::optional<double> with_point = number_in(cell, '.');
      const std::optional<double> with_comma = number_in(cell, ',');
      if (cell.find_first_of(".,") == npos || (!with_point && !with_comma)) continue;
      const bool is_as_written = separator == ',' && (layout.groups_thousands == (cell.find(',') != npos));
      if (with_point && with_comma && is_as_written) continue;
      std::string& example = !with_comma ? for_point : !with_point ? for_comma : in_doubt;
      if (example.empty()) example = fmt::format("{} on line {}", cell, row.line);
    }
  }
  if (!for_point.empty() && !for_comma.empty()) {
    throw UserError(
        fmt::format("{} has a decimal point, and {} a decimal comma; save it with one", for_point, for_comma));
  }
  if (for_point.empty() && for_comma.empty() && !in_doubt.empty()) {
    throw UserError(in_doubt + " may have decimals or thousands; give the file as the profiler wrote it");
  }
  decimal_mark_ = for_comma.empty() ? '.' : ',';
}

std::optional<size_t> ProfileTable::column_of(Names names) const {
  for (const std::string_view name : names) {
    if (const auto found = columns_.find(name); found != columns_.end()) return found->second;
  }
  return std::nullopt;
}

std::string ProfileTable::text(const CsvRow& row, Names names) const {
  const size_t column = column_of(names).value_or(npos);
  return column < row.cells.size() ? row.cells[column] : "";
}

std::optional<double> ProfileTable::number(const CsvRow& row, Names names, double percent) const {
  const std::string cell = text(row, names);
  if (is_absent(cell)) return std::nullopt;
  const double value = number_in(cell, decimal_mark_).value_or(-1);
  if (value >= 0 && value < 1e18) return cell.ends_with('%') ? value * percent : value;
  refuse(row, names, "is not a number of 0 or more");
}

void ProfileTable::refuse(const CsvRow& row, Names names, std::string_view fault) const {
  throw UserError(fmt::format("line {}: '{:.80}' in the column {} {}", row.line, text(row, names),
                              keys_.at(column_of(names).value_or(0)), fault));
}

}  // namespace kw
