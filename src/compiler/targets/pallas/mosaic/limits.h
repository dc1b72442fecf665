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

/// Ends the name of a way to run a product whose operands go through registers to shared memory.
inline constexpr const char* kStaged = " staged";

/// Of the ways to run a product, those whose sums fit in registers, and whose operands TMA copies if any's are.
std::vector<Implementation> best_products(const std::vector<Implementation>& all);

}  // namespace kw::mosaic
