#include "data/json_view.h"

#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

namespace kw {

using Json = nlohmann::ordered_json;

const Json& value_at(const Json& json, std::string_view path) {
  static const Json kNothing;
  const size_t dot = path.find('.');
  const std::string key(path.substr(0, dot));
  const bool is_position = json.is_array() && std::isdigit(key[0]) != 0 && std::stoul(key) < json.size();
  if (!is_position && !json.contains(key)) return kNothing;
  const Json& part = is_position ? json[std::stoul(key)] : json[key];
  return dot == std::string_view::npos ? part : value_at(part, path.substr(dot + 1));
}

std::string text_at(const Json& json, std::string_view path) {
  const Json& value = value_at(json, path);
  return value.is_string() ? value.get<std::string>() : "";
}

std::optional<double> number_at(const Json& json, std::string_view path) {
  const Json& value = value_at(json, path);
  return value.is_number() && !std::isnan(value.get<double>()) ? std::optional(value.get<double>()) : std::nullopt;
}

std::optional<bool> flag_at(const Json& json, std::string_view path) {
  const Json& value = value_at(json, path);
  return value.is_boolean() ? std::optional(value.get<bool>()) : std::nullopt;
}

void add_new_key(Json& object, std::string key, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(std::move(key), std::move(value));
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace kw
