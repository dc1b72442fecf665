#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace kw {

/// Reads the fields of an object that someone else wrote. A null field is an absent one. Faults are UserErrors.
class Fields {
 public:
  explicit Fields(const nlohmann::ordered_json& object);

  /// Null if absent.
  const nlohmann::ordered_json* find(const std::string& name) const;

  /// Required if there is no `fallback`. Lengths are in characters.
  std::string text(const std::string& name, const std::optional<std::string>& fallback, size_t shortest = 0,
                   size_t longest = SIZE_MAX) const;
  double number(const std::string& name, double fallback, double least, double most) const;
  /// A whole number, `least` or more.
  std::optional<int64_t> whole(const std::string& name, int64_t least) const;
  bool flag(const std::string& name, bool fallback = false) const;
  /// The position among `words` of the field's text.
  int choice(const std::string& name, int fallback, std::initializer_list<std::string_view> words) const;
  /// Refuses any other field.
  void allow_only(const std::set<std::string>& names) const;

 private:
  const nlohmann::ordered_json& object_;
};

/// Throws a UserError for what is not JSON, or has more levels or keys than a request can.
nlohmann::ordered_json parse_object(const std::string& text);

}  // namespace kw
