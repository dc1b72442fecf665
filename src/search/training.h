#pragma once

#include "search/optimizer.h"

namespace kw {

/// `optimize --train`. A worker cuts the task's forward and backward pass into segments, each of which is optimized as
/// a task of its own. Their files are joined into one, whose gradients are then judged.
Optimized optimize_training(Optimizer& optimizer, ForkServer& server, Judge& judge, const Task& task,
                            const OptimizeOptions& options);

}  // namespace kw
