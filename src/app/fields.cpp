#include "app/fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kw {

using Json = nlohmann::ordered_json;

Fields::Fields(const Json& object) : object_(object) {
  if (!object.is_object()) throw UserError("expected a JSON object");
}

const Json* Fields::find(const std::string& name) const {
  const auto found = object_.find(name);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

std::string Fields::text(const std::string& name, const std::optional<std::string>& fallback, size_t shortest,
                         size_t longest) const {
  const Json* value = find(name);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr) throw UserError(name + " is required");
  if (!value->is_string()) throw UserError(name + " must be a string");
  const auto& bytes = value->get_ref<const std::string&>();
  const size_t length = std::count_if(bytes.begin(), bytes.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
  if (length < shortest || length > longest) {
    throw UserError(fmt::format("{} must have {} to {} characters, not {}", name, shortest, longest, length));
  }
  return bytes;
}

double Fields::number(const std::string& name, double fallback, double least, double most) const {
  const Json* value = find(name);
  if (value == nullptr) return fallback;
  if (!value->is_number() || value->get<double>() < least || value->get<double>() > most) {
    throw UserError(fmt::format("{} must be a number from {:g} to {:g}", name, least, most));
  }
  return value->get<double>();
}

bool Fields::flag(const std::string& name) const {
  const Json* value = find(name);
  if (value != nullptr && !value->is_boolean()) throw UserError(name + " must be true or false");
  return value != nullptr && value->get<bool>();
}

int Fields::choice(const std::string& name, int fallback, std::initializer_list<std::string_view> words) const {
  if (find(name) == nullptr) return fallback;
  const auto* found = std::find(words.begin(), words.end(), text(name, ""));
  if (found != words.end()) return static_cast<int>(found - words.begin());
  std::string known;
  for (const std::string_view word : words) known += fmt::format("{}{}", known.empty() ? "" : ", ", word);
  throw UserError(fmt::format("{} must be one of {}", name, known));
}

Json parse_object(const std::string& text) {
  // Deep values would overflow the stack when copied, and an ordered object takes quadratic time in its keys.
  constexpr int kMostDepth = 16;
  constexpr int kMostKeys = 4000;  // a batch of 100 with all of KernelGYM's fields
  int keys = 0;
  const auto guard = [&](int depth, Json::parse_event_t event, Json& /*value*/) {
    if (depth > kMostDepth) throw UserError("the JSON is nested too deeply");
    if (event == Json::parse_event_t::key && ++keys > kMostKeys) throw UserError("the JSON has too many keys");
    return true;
  };
  try {
    return Json::parse(text, guard);
  } catch (const Json::exception& error) {
    throw UserError(fmt::format("this is not JSON: {:.200}", error.what()));
  }
}

}  // namespace kw
