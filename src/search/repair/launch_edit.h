#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kw {

/// A new value for one of a Triton kernel's constexpr arguments, or for num_warps or num_stages.
struct SettingChange {
  std::string kernel;
  std::string name;
  int64_t from = 0;
  int64_t to = 0;
};

/// The source with the change made, by the narrowest edit first; none if the value's origin cannot be found.
/// A grid often repeats a block size as a bare number, so the wider edit changes every such number.
std::vector<std::string> edits_for(const std::string& source, const SettingChange& change);

}  // namespace kw
