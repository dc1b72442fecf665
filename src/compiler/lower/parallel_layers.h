#pragma once

#include "compiler/lower/call.h"

namespace kw {

/// Linear layers or convolutions that read one tensor and differ only in their weights, as those for queries, keys and
/// values do. As one wider layer they take one launch, and read that tensor once.
struct ParallelLayers {
  std::vector<int> layers;  ///< positions of operators, in order
  std::vector<int> folds;   ///< of the folded norms that give some of them their weights
};

std::vector<ParallelLayers> parallel_layers(const SourceGraph& source);

/// The result of each layer, as a slice of what `lowering` makes of the wider one. None if it declines.
/// The joined weights are appended to `tensors`.
Results lower_as_one(const std::vector<Call>& layers, std::vector<LoweredTensor>& tensors, const Lowering& lowering);

}  // namespace kw
