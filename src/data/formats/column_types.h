#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <unordered_map>
#include <vector>

namespace kw {

/// The type of a column or of a whole table, which widens to hold what it is given.
///
/// As JSON it is written like a value of it: Arrow's name for a leaf ("int64"), an array of one type for a list, and an
/// object of types for a struct or a table. "mixed" is a leaf that holds values of several types.
class ColumnType {
 public:
  ColumnType() = default;
  explicit ColumnType(const nlohmann::ordered_json& written) { widen_by_type(written); }

  void widen_by_value(const nlohmann::ordered_json& value);
  void widen_by_type(const nlohmann::ordered_json& written);
  /// Widens by the parts of `usual` that it has, where the two agree in kind. No column is added.
  void prefer(const nlohmann::ordered_json& usual);

  nlohmann::ordered_json written() const;

  /// Parquet has no column of mixed values, nor a struct without fields, and a struct of very many is really a map:
  /// these become text, and their values JSON.
  nlohmann::ordered_json storable_type(bool is_table = true) const;
  nlohmann::ordered_json storable_value(const nlohmann::ordered_json& value, bool is_table = true) const;

 private:
  enum class Kind { leaf, list, fields };

  /// False if it holds another kind, and so is now mixed.
  bool become(Kind kind);
  void widen_by_leaf(const std::string& name);
  ColumnType& field(const std::string& name);
  bool becomes_text() const;

  Kind kind_ = Kind::leaf;
  std::string leaf_ = "null";
  std::vector<ColumnType> parts_;  ///< a list's element, or the fields
  std::vector<std::string> names_;
  std::unordered_map<std::string, size_t> places_;
};

}  // namespace kw
