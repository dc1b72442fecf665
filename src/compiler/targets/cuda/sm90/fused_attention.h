#pragma once

#include "compiler/lower/call.h"
#include "hardware/chip.h"

namespace kw::sm90 {

/// Autograd takes attention as a pair of fused operators, one pair for each of PyTorch's libraries: the first also
/// gives the log-sum-exp, which the second reads. Either becomes one call of the templates, or stays the library's
/// whatever the other does. For any other operator there are no results.
Results lower_fused_attention(const Call& call, const Chip& chip);

}  // namespace kw::sm90
