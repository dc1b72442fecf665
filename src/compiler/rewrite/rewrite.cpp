#include "compiler/rewrite/rewrite.h"

#include "compiler/rewrite/passes.h"

namespace kw {

Graph rewrite(Graph graph) {
  // The other passes compare and subtract extents.
  if (SizeScope::current() != nullptr) return keep_fp8(fold_constants(drop_unit_reductions(recognize_mish(graph))));
  for (const auto pass :
       {recognize_mish, drop_unit_reductions, fold_uniform, fold_constants, hoist_sums, fold_constants, share_moments,
        hoist_extremes, merge_reductions, drop_unit_reductions, fold_constants, keep_fp8}) {
    graph = pass(graph);
  }
  return graph;
}

}  // namespace kw
