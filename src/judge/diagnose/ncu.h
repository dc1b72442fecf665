#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "judge/verdict.h"

namespace kw {

/// One entry for each launch in the table of `ncu --csv`, from its details page or its raw one. Nothing for any other
/// text. Throws a UserError if the table cannot be read.
std::optional<std::vector<KernelProfile>> read_ncu(std::string_view text);

}  // namespace kw
