#pragma once

#include "data/tasks/trace.h"

namespace kw {

/// What a forward pass would cost on an H100, by a rule of thumb for each operator: enough to choose sizes by.
struct EagerCost {
  double ms = 0;
  double unfusable_ms = 0;  ///< of its products and sorts, which take as long in any kernel
  double flops = 0;
  double most_elements = 0;  ///< of a tensor that is not a weight
  double weights = 0;
};

EagerCost eager_cost_of(const Trace& nodes);

/// How many times as fast as eager it would be with all else fused away. `bytes` are its inputs', weights' and
/// outputs'.
double room_of(const EagerCost& cost, double bytes);

}  // namespace kw
