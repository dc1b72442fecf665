#pragma once

#include <vector>

#include "search/tuning/tuner.h"

/// Which plans are worth timing after a given one.
namespace kw {

/// Every way to change one decision; the library comes first, as it must always be timed. A network has too many
/// decisions for that, so there all that have an option take it together.
std::vector<Choices> neighbours(const Variant& centre);

/// `centre` with every change that made it faster by the factor `tie`, the best option of each decision winning.
Choices all_gains(const Variant& centre, const std::vector<const Variant*>& tried, double tie);

/// That, with each contraction's strategy from whichever plan spent the least on it and on preparing its operands.
Choices best_of_each(const Variant& centre, const std::vector<const Variant*>& tried, double tie);

bool is_network(const Compilation& compilation);

}  // namespace kw
