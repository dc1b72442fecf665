#pragma once

#include <string>
#include <string_view>

namespace kw {

/// `text(item)` for each item, with `separator` between them.
template <class Items, class Text>
std::string join(const Items& items, std::string_view separator, const Text& text) {
  std::string joined;
  bool first = true;
  for (const auto& item : items) {
    if (!first) joined += separator;
    joined += text(item);
    first = false;
  }
  return joined;
}

template <class Items>
std::string join(const Items& items, std::string_view separator) {
  return join(items, separator, [](const auto& item) { return item; });
}

template <class Items>
std::string join_numbers(const Items& numbers, std::string_view separator = ", ") {
  return join(numbers, separator, [](auto number) { return std::to_string(number); });
}

}  // namespace kw
