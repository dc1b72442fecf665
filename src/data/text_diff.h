#pragma once

#include <string>
#include <string_view>

namespace kw {

/// A unified diff, as `patch` reads it, with three lines of context. Empty for equal texts.
std::string unified_diff(std::string_view before, std::string_view after);

}  // namespace kw
