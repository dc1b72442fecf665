#pragma once

#include "compiler/tile/schedule.h"

namespace kw {

/// Schedules for a kernel built around a dot: tile shapes that fit the chip, ranked by an estimate of how long their
/// matrix units, loads and epilogue take.
std::vector<Schedule> contraction_schedules(const Graph& graph, const Kernel& kernel, const Space& space,
                                            const Sides& sides, const Chip& chip);

/// A small, plain schedule for a contraction that rarely runs, so that it compiles quickly.
Schedule fallback_schedule(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip);

/// A leading summed axis whose range a bound narrows for a whole program, as a transposed convolution's phase does.
struct Narrowed {
  int axis = -1;
  Bound bound;
};

/// The summed axes that `schedule` lets a program narrow, outermost first.
std::vector<Narrowed> narrowed_axes(const Space& space, int contraction, const Schedule& schedule);

/// Whether a program loops over the batch, as it does to sum scaled blocks.
bool sums_over_batch(const Schedule& schedule);

/// The sizes of the dots that an unrolled sum of `depth` positions is written as.
FixedShape unrolled_blocks(int64_t depth, int64_t largest);

}  // namespace kw
