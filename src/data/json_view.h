#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

// Lenient reading of rows and stored verdicts. A path is keys or positions with dots between them: "prompt.0.role".
// What is absent, or of another type, is empty.
namespace kw {

const nlohmann::ordered_json& value_at(const nlohmann::ordered_json& json, std::string_view path);
std::string text_at(const nlohmann::ordered_json& json, std::string_view path);
std::optional<double> number_at(const nlohmann::ordered_json& json, std::string_view path);
std::optional<bool> flag_at(const nlohmann::ordered_json& json, std::string_view path);

/// Adds a key that the object is known to lack, without the search that `object[key]` makes through all the others.
void add_new_key(nlohmann::ordered_json& object, std::string key, nlohmann::ordered_json value);

/// Null for an empty text.
nlohmann::ordered_json text_or_null(const std::string& text);

}  // namespace kw
