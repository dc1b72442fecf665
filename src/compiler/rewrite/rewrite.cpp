#include "compiler/rewrite/rewrite.h"

#include "compiler/rewrite/passes.h"

namespace kw {

Graph rewrite(Graph graph, bool has_float64) {
  for (const auto pass : {recognize_mish, drop_unit_reductions, fold_uniform, fold_constants}) graph = pass(graph);
  graph = hoist_sums(graph, has_float64);
  for (const auto pass : {fold_constants, share_moments, hoist_extremes, merge_reductions, drop_unit_reductions,
                          sink_scales, fold_constants, keep_fp8}) {
    graph = pass(graph);
  }
  return graph;
}

}  // namespace kw
