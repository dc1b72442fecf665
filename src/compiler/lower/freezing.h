#pragma once

#include "compiler/ir/source_graph.h"

namespace kw {

/// Folds each batch norm that uses running statistics into the weight and bias of the convolution or linear layer that
/// only it reads. That pays only if weights are prepared once.
SourceGraph with_folded_norms(const SourceGraph& source);

}  // namespace kw
