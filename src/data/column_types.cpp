#include "data/column_types.h"

#include <nlohmann/json.hpp>

#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

std::string wider_leaf(const std::string& left, const std::string& right) {
  const auto both = [&](auto is) { return is(left) && is(right); };
  const auto is_whole = [](const std::string& name) { return name.starts_with("int") || name.starts_with("uint"); };
  if (left == right) return left;
  if (both([](const std::string& name) { return name == "string" || name == "large_string"; })) return "large_string";
  if (both(is_whole)) return left == "uint64" || right == "uint64" ? "mixed" : "int64";
  if (both([&](const std::string& name) { return is_whole(name) || name == "float" || name == "double"; })) {
    return "double";
  }
  return "mixed";
}

bool becomes_text(const Json& type) { return type == "mixed" || (type.is_object() && type.empty()); }

}  // namespace

Json type_of_value(const Json& value) {
  if (value.is_object()) {
    Json fields = Json::object();
    for (const auto& field : value.items()) fields[field.key()] = type_of_value(field.value());
    return fields;
  }
  if (value.is_array()) {
    Json element = "null";
    for (const Json& item : value) widen_type(element, type_of_value(item));
    return Json::array({element});
  }
  if (value.is_string()) return "string";
  if (value.is_boolean()) return "bool";
  if (value.is_number_float()) return "double";
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return "uint64";
  return value.is_number() ? "int64" : "null";
}

void widen_type(Json& type, const Json& other) {
  if (other == "null") return;
  if (type.is_null() || type == "null") {
    type = other;
  } else if (type.type() != other.type()) {
    type = "mixed";
  } else if (type.is_object()) {
    for (const auto& field : other.items()) {
      if (!type.contains(field.key())) type[field.key()] = "null";
      widen_type(type[field.key()], field.value());
    }
  } else if (type.is_array()) {
    widen_type(type[0], other[0]);
  } else {
    type = wider_leaf(type, other);
  }
}

void prefer_type(Json& type, const Json& usual) {
  if (type.is_object() && usual.is_object()) {
    for (const auto& field : usual.items()) {
      if (type.contains(field.key())) prefer_type(type[field.key()], field.value());
    }
  } else if (type.is_array() && usual.is_array()) {
    prefer_type(type[0], usual[0]);
  } else {
    Json wider = type;
    widen_type(wider, usual);
    if (wider != "mixed") type = wider;
  }
}

Json storable_type(const Json& type) {
  if (becomes_text(type)) return "string";
  Json stored = type;
  if (type.is_structured()) {
    for (Json& part : stored) part = storable_type(part);
  }
  return stored;
}

Json storable_value(const Json& value, const Json& type) {
  if (value.is_null() || value.is_string()) return value;
  if (becomes_text(type)) return json_line(value);
  if (type == "double") return value.get<double>();
  if (!type.is_structured()) return value;
  Json stored = type.is_array() ? Json::array() : Json::object();
  for (const auto& part : value.items()) {
    if (type.is_array()) {
      stored.push_back(storable_value(part.value(), type[0]));
    } else {
      stored[part.key()] = storable_value(part.value(), type.at(part.key()));
    }
  }
  return stored;
}

}  // namespace kw
