#include "hardware/target.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace kw {

namespace {

constexpr std::array<std::string_view, 5> kTargetNames{"fastest", "triton", "cuda", "pallas", "ascend"};

}  // namespace

std::string_view name_of(Target target) { return kTargetNames.at(static_cast<size_t>(target)); }

Target target_named(std::string_view name) {
  const auto* found = std::find(kTargetNames.begin(), kTargetNames.end(), name);
  if (found == kTargetNames.end())
    throw UserError(fmt::format("unknown target '{}'; the targets are triton, cuda, pallas and ascend", name));
  return static_cast<Target>(found - kTargetNames.begin());
}

}  // namespace kw
