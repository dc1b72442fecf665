#include "app/fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace kw {

using Json = nlohmann::ordered_json;

namespace {

/// Deep values would overflow the stack when copied, and an ordered object takes quadratic time in its keys. The
/// parser's own callback is no way to check for these: with one, an array of objects takes quadratic time.
class SizeCheck : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return value(); }
  bool boolean(bool /*value*/) override { return value(); }
  bool number_integer(number_integer_t /*value*/) override { return value(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return value(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return value(); }
  bool string(string_t& /*value*/) override { return value(); }
  bool binary(binary_t& /*value*/) override { return value(); }
  bool key(string_t& name) override {
    if (name.size() > kLongestKey)
      throw UserError(fmt::format("the JSON has a key of more than {} bytes", kLongestKey));
    return true;
  }
  bool start_object(size_t /*size*/) override { return descend(); }
  bool start_array(size_t /*size*/) override { return descend(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    throw UserError(fmt::format("this is not JSON: {:.200}", error.what()));
  }

 private:
  static constexpr size_t kLongestKey = 200;
  static constexpr int kMostDepth = 16;
  static constexpr int kMostValues = 5000;  // a batch of 100 with all of KernelGYM's fields has 3,000

  bool value() {
    if (++values_ > kMostValues) throw UserError(fmt::format("the JSON has more than {} values", kMostValues));
    return true;
  }

  bool descend() {
    if (++depth_ > kMostDepth) throw UserError("the JSON is nested too deeply");
    return value();
  }

  int depth_ = 0;
  int values_ = 0;
};

}  // namespace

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

std::optional<int64_t> Fields::whole(const std::string& name, int64_t least) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number_integer() || value->get<int64_t>() < least) {
    throw UserError(fmt::format("{} must be a whole number, {} or more", name, least));
  }
  return value->get<int64_t>();
}

bool Fields::flag(const std::string& name, bool fallback) const {
  const Json* value = find(name);
  if (value != nullptr && !value->is_boolean()) throw UserError(name + " must be true or false");
  return value == nullptr ? fallback : value->get<bool>();
}

int Fields::choice(const std::string& name, int fallback, std::initializer_list<std::string_view> words) const {
  if (find(name) == nullptr) return fallback;
  const auto* found = std::find(words.begin(), words.end(), text(name, ""));
  if (found != words.end()) return static_cast<int>(found - words.begin());
  throw UserError(fmt::format("{} must be one of {}", name, join(words, ", ")));
}

void Fields::allow_only(const std::set<std::string>& names) const {
  for (const auto& item : object_.items()) {
    if (names.contains(item.key())) continue;
    throw UserError(fmt::format("there is no option '{:.100}'; there are {}", item.key(), join(names, ", ")));
  }
}

Json parse_object(const std::string& text) {
  SizeCheck check;
  Json::sax_parse(text, &check);
  return Json::parse(text);
}

}  // namespace kw
