#include "data/formats/column_types.h"

#include <nlohmann/json.hpp>

#include "data/json_view.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostFields = 1000;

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

std::string leaf_of(const Json& value) {
  if (value.is_string()) return "string";
  if (value.is_boolean()) return "bool";
  if (value.is_number_float()) return "double";
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return "uint64";
  return value.is_number() ? "int64" : "null";
}

}  // namespace

bool ColumnType::become(Kind kind) {
  if (kind_ == Kind::leaf && leaf_ == "null") {
    kind_ = kind;
    if (kind == Kind::list) parts_.resize(1);
  }
  if (kind_ == kind) return true;
  *this = {};
  leaf_ = "mixed";
  return false;
}

void ColumnType::widen_by_leaf(const std::string& name) {
  if (name != "null" && become(Kind::leaf)) leaf_ = leaf_ == "null" ? name : wider_leaf(leaf_, name);
}

ColumnType& ColumnType::field(const std::string& name) {
  const auto [place, is_new] = places_.try_emplace(name, parts_.size());
  if (is_new) {
    names_.push_back(name);
    parts_.emplace_back();
  }
  return parts_[place->second];
}

void ColumnType::widen_by_value(const Json& value) {
  if (!value.is_structured()) return widen_by_leaf(leaf_of(value));
  if (!become(value.is_array() ? Kind::list : Kind::fields)) return;
  for (auto part = value.begin(); part != value.end(); ++part) {
    (value.is_array() ? parts_[0] : field(part.key())).widen_by_value(*part);
  }
}

void ColumnType::widen_by_type(const Json& written) {
  if (!written.is_structured()) return widen_by_leaf(written.is_null() ? "null" : written.get<std::string>());
  if (!become(written.is_array() ? Kind::list : Kind::fields)) return;
  for (auto part = written.begin(); part != written.end(); ++part) {
    (written.is_array() ? parts_[0] : field(part.key())).widen_by_type(*part);
  }
}

void ColumnType::prefer(const Json& usual) {
  if (kind_ == Kind::fields && usual.is_object()) {
    for (const auto& part : usual.items()) {
      if (places_.contains(part.key())) field(part.key()).prefer(part.value());
    }
  } else if (kind_ == Kind::list && usual.is_array()) {
    parts_[0].prefer(usual[0]);
  } else {
    ColumnType wider = *this;
    wider.widen_by_type(usual);
    if (wider.leaf_ != "mixed") *this = std::move(wider);
  }
}

Json ColumnType::written() const {
  if (kind_ != Kind::fields) return kind_ == Kind::leaf ? Json(leaf_) : Json::array({parts_[0].written()});
  Json fields = Json::object();
  for (size_t i = 0; i < parts_.size(); ++i) add_new_key(fields, names_[i], parts_[i].written());
  return fields;
}

bool ColumnType::becomes_text() const {
  return leaf_ == "mixed" || (kind_ == Kind::fields && (parts_.empty() || parts_.size() > kMostFields));
}

Json ColumnType::storable_type(bool is_table) const {
  if (!is_table && becomes_text()) return "string";
  if (kind_ != Kind::fields) return kind_ == Kind::leaf ? Json(leaf_) : Json::array({parts_[0].storable_type(false)});
  Json fields = Json::object();
  for (size_t i = 0; i < parts_.size(); ++i) add_new_key(fields, names_[i], parts_[i].storable_type(false));
  return fields;
}

Json ColumnType::storable_value(const Json& value, bool is_table) const {
  if (value.is_null() || value.is_string()) return value;
  if (!is_table && becomes_text()) return json_line(value);
  if (kind_ == Kind::leaf) return leaf_ == "double" ? Json(value.get<double>()) : value;
  Json stored = kind_ == Kind::list ? Json::array() : Json::object();
  for (auto part = value.begin(); part != value.end(); ++part) {
    if (kind_ == Kind::list) {
      stored.push_back(parts_[0].storable_value(*part, false));
    } else {
      add_new_key(stored, part.key(), parts_[places_.at(part.key())].storable_value(*part, false));
    }
  }
  return stored;
}

}  // namespace kw
