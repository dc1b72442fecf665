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

/// Arrow's objects live in Python, so this is all that C++ sees of them. Types are those of column_types.h.
/// Failures are UserErrors.
struct Parquet {
  /// Hands over each row, holding only a few at a time, and gives the columns' types.
  std::function<nlohmann::ordered_json(const std::string& path,
                                       const std::function<void(nlohmann::ordered_json row)>& take)>
      read;
  std::function<std::unique_ptr<RowSink>(const std::string& path, const nlohmann::ordered_json& types)> create;
};

}  // namespace kw
