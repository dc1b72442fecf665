#pragma once

#include <functional>
#include <optional>

#include "compiler/ir/value.h"

/// A few rows times quantised weights leave a GPU about four instructions for each weight, before it falls behind its
/// memory. Where a weight is `level * scale + offset`, and the level is some bits of a byte, two are enough:
///
///   sum(x * weight)  ->  sum over runs of (scale * sum(x * level) + offset * sum(x))
///
/// A run is the two or four words that a thread loads. A word with all but one field masked out is a subnormal
/// float32, which is multiplied as it is.
namespace kw {

inline constexpr int64_t kMostRunWords = 4;

/// The terms, one for each run, of `x * weights` along the last axis.
/// Nothing if the weights have another form, or if `is_constant` fails for the input that holds their levels.
std::optional<Value> terms_by_runs(Value x, Value weights, const std::function<bool(const Node&)>& is_constant);

}  // namespace kw
