#pragma once

#include "compiler/target_machine.h"
#include "compiler/tile/schedule.h"

namespace kw::mosaic {

/// Only Hopper has.
inline bool has_wgmma(int capability) { return capability == 90; }

/// The operators that Mosaic GPU has no way to compute on this chip.
std::set<int> declined(const SourceGraph& source, const Chip& chip);

std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel);

/// Triton's schedules, cut to what one warpgroup's registers hold.
std::vector<Schedule> for_warpgroups(std::vector<Schedule> schedules);

/// Of the ways to run a product, those whose sums fit in registers, and of them those whose operands TMA copies, or
/// else those whose operands are gathered straight into shared memory.
std::vector<Implementation> best_products(const std::vector<Implementation>& all);

}  // namespace kw::mosaic
