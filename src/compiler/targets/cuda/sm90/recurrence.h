#pragma once

#include "compiler/ir/graph.h"
#include "hardware/chip.h"
#include "kernels/sm90/recurrence_forms.h"

namespace kw::sm90 {

/// The ways to run a Recur node in its template, the likeliest to be fastest first. There may be none.
std::vector<RecurrenceForm> recurrence_forms(const Graph& graph, NodeId recurrence, const Chip& chip);

}  // namespace kw::sm90
