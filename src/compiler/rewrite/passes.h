#pragma once

#include "compiler/ir/graph.h"

namespace kw {

/// x * tanh(softplus(x)) becomes Mish, which takes one exponential instead of three transcendental functions.
Graph recognize_mish(const Graph& graph);

/// A reduction or scan of one element is elementwise, and would otherwise cut a fused group in two.
Graph drop_unit_reductions(const Graph& graph);

/// Joins chains of constant factors and limits where no rounding changes, and drops those that do nothing: every
/// instruction in an epilogue is paid once for each element.
Graph fold_constants(const Graph& graph);

/// Masks that are built from positions alone often hide nothing. What comes out the same everywhere becomes a constant,
/// so that attention sees only the mask that matters, and a gather at such positions becomes a view.
Graph fold_uniform(const Graph& graph);

/// Sums and average pools move ahead of the affine maps before them, when that lets them pass through a contraction,
/// which then computes far fewer elements, or frees them from waiting for a norm's statistics.
Graph hoist_sums(const Graph& graph, bool has_float64);

/// A sum that has moved ahead of a norm reads what the norm's statistics read. Moments of the sum's tiles give both, in
/// one pass that fits a contraction's epilogue.
Graph share_moments(const Graph& graph);

/// Maxima, minima and max pools move ahead of monotonic maps, which then run on fewer elements. Ahead of a norm, they
/// need not wait for its statistics, so the tensor that is normalized need not be stored.
Graph hoist_extremes(const Graph& graph);

/// Queries are often scaled after they are cut from one projection with the keys and values, which takes a kernel and a
/// tensor of its own. The factor moves to the contraction that reads them, and they are rounded once less.
Graph sink_scales(const Graph& graph);

/// A half-precision contraction of values that were FP8 reads them as they were: half the bytes, at twice the rate.
Graph keep_fp8(const Graph& graph);

/// An assignment through a view is captured as an update of the view, which a second one puts back. They become one
/// update of the tensor itself, which can be made in place.
Graph compose_updates(const Graph& graph);

/// A pool or reduction of another of its kind becomes one, with nothing stored between.
Graph merge_reductions(const Graph& graph);

}  // namespace kw
