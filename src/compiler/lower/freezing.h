#pragma once

#include <string_view>

#include "compiler/ir/source_graph.h"
#include "compiler/lower/call.h"

namespace kw {

/// An operator of our own, which gives a layer's new weight and bias. It has the norm's arguments, and the layer's as
/// "kernel" and "shift".
inline constexpr std::string_view kFoldedNorm = "kernelwright.folded_norm.default";
Results lower_folded_norm(const Call& call);

/// Folds each batch norm that uses running statistics into the weight and bias of the convolution or linear layer that
/// only it reads. That pays only if weights are prepared once.
SourceGraph with_folded_norms(const SourceGraph& source);

}  // namespace kw
