#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace kw {

/// Takes the rows of one file.
class RowSink {
 public:
  virtual ~RowSink() = default;
  virtual void add(const nlohmann::ordered_json& row) = 0;
  virtual void close() = 0;
};

enum class TableKind { parquet, json_lines };

/// Python's libraries read and write tables, and this is all that C++ sees of them. Types are written as in
/// column_types.h. Failures are UserErrors.
struct Parquet {
  /// Hands over each row, holding only a few at a time, and gives the columns' types if the file states them. A row
  /// that cannot be read comes as a text that says why, and a blank line as null.
  std::function<nlohmann::ordered_json(TableKind kind, const std::string& path,
                                       const std::function<void(nlohmann::ordered_json row)>& take)>
      read;
  std::function<std::unique_ptr<RowSink>(TableKind kind, const std::string& path, const nlohmann::ordered_json& types)>
      create;
  /// In time linear in an object's keys, which `ordered_json::parse` is not.
  std::function<nlohmann::ordered_json(const std::string& text)> parse;
};

}  // namespace kw
