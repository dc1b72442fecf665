#pragma once

#include <string>

#include "compiler/ir/source_graph.h"
#include "judge/options.h"
#include "search/tuning/device_timer.h"
#include "store/tuning_cache.h"

namespace kw {

/// Where PyTorch's settings, as the task leaves them, let it multiply float32 operands in TF32.
struct Tf32Permission {
  bool matmul = false;
  bool convolution = true;
};

/// Sets each float32 contraction to the precision that eager uses for it on this device. Permission is not use: cuDNN
/// picks TF32 for some shapes and float32 for others. An operator that cannot be probed stays at float32.
void observe_precision(SourceGraph& graph, Tf32Permission permission, const Task& task, Workshop& workshop,
                       TuningCache& cache, const std::string& device);

/// With no device to observe: `--precision tf32` lowers every float32 contraction.
void assume_tf32(SourceGraph& graph);

}  // namespace kw
