#pragma once

#include <nlohmann/json_fwd.hpp>

// A column's type is written like a value of it: Arrow's name for a leaf ("int64"), an array of one type for a list,
// and an object of types for a struct or a whole table. "mixed" is a leaf that holds values of several types.
namespace kw {

nlohmann::ordered_json type_of_value(const nlohmann::ordered_json& value);

/// Widens `type` until it holds the values of `other` too.
void widen_type(nlohmann::ordered_json& type, const nlohmann::ordered_json& other);

/// Widens `type` by the parts of `usual` that it has, where the two agree in kind. No column is added.
void prefer_type(nlohmann::ordered_json& type, const nlohmann::ordered_json& usual);

/// Parquet has no column of mixed values, nor a struct without fields: these become text, and their values JSON.
nlohmann::ordered_json storable_type(const nlohmann::ordered_json& type);
nlohmann::ordered_json storable_value(const nlohmann::ordered_json& value, const nlohmann::ordered_json& type);

}  // namespace kw
