#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/csv_rows.h"

namespace kw {

/// A profiler's CSV table, as the tool wrote it or as a spreadsheet in any locale saved it again. What cannot be read
/// for certain is a UserError that names the line.
class ProfileTable {
 public:
  /// Keys of columns, of which the first that the table has is meant: they differ between a tool's versions.
  using Names = std::initializer_list<std::string_view>;

  struct Layout {
    bool (*is_header)(const ProfileTable& table);
    bool (*holds_numbers)(const std::string& key);
    bool groups_thousands = false;  ///< whether the tool itself writes 1,024
  };

  /// The table under the first line of `text` that is a header. Notes and repeated headers among its rows are left out.
  static std::optional<ProfileTable> find(std::string_view text, const Layout& layout);

  /// "Task Duration(us)" gives "task_duration_us".
  static std::string key_of(std::string_view title);

  const std::vector<std::string>& keys() const { return keys_; }
  const std::vector<CsvRow>& rows() const { return rows_; }
  bool has(Names names) const { return column_of(names).has_value(); }

  /// Empty if there is no such cell.
  std::string text(const CsvRow& row, Names names) const;
  /// Nothing for an empty cell, N/A and the like. "50%" is `percent` times 50.
  std::optional<double> number(const CsvRow& row, Names names, double percent = 1) const;

  /// Throws a UserError about a cell.
  [[noreturn]] void refuse(const CsvRow& row, Names names, std::string_view fault) const;

 private:
  explicit ProfileTable(const std::vector<std::string>& titles);
  std::optional<size_t> column_of(Names names) const;
  void take_rows(std::vector<CsvRow> rows, bool ends_mid_line);
  void settle_decimal_mark(const Layout& layout, char separator);

  std::vector<std::string> keys_;
  std::map<std::string, size_t, std::less<>> columns_;
  std::vector<CsvRow> rows_;
  char decimal_mark_ = '.';
};

}  // namespace kw
