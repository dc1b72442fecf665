#pragma once

#include "compiler/tile/evaluator.h"
#include "compiler/tile/schedule.h"

namespace kw {

/// How a Recur node runs in one launch. Rows of the batch do not depend on each other, so a program takes some of them
/// through every time step and never waits for another program.
struct RecurrenceSchedule {
  int64_t rows = 1;   ///< one is multiplied by products and a sum, and more by a dot
  int64_t units = 0;  ///< whose gates are computed at a time
  int64_t depth = 0;  ///< units of the hidden state that are multiplied at a time
  int warps = 4;
  double estimated_seconds = 0;
};

std::string to_string(const RecurrenceSchedule& schedule);

/// The cost model's favourite first.
std::vector<RecurrenceSchedule> recurrence_schedules(const Graph& graph, NodeId node, const Chip& chip);

/// About how long the library takes. For large layers that is less than the favourite: few programs do all its work.
double library_seconds(const Graph& graph, NodeId node);

/// If one tile holds all the weights, they and the state stay on chip. Otherwise each step reads the weights again, and
/// the state that the step before it stored.
tile::Program recurrence_program(const Graph& graph, NodeId node, const RecurrenceSchedule& schedule,
                                 const Names& names);

}  // namespace kw
