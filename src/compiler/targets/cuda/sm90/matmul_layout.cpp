#include "compiler/targets/cuda/sm90/matmul_layout.h"

#include <algorithm>
#include <bit>

#include "compiler/targets/cuda/cuda_ops.h"

namespace kw::sm90 {

namespace {

constexpr int64_t kNarrowestSpan = 8;
constexpr int64_t kPartSpan = 32;
constexpr int64_t kLongestUnhiddenSum = 128;

/// Under padding or a concatenation, a contraction's axes run on past its operands.
bool stays_inside(const Graph& graph, const Instance& load) {
  const auto holds = [](const Index& coordinate, Extent extent) { return Bound{coordinate, extent}.always_holds(); };
  const Shape& shape = graph[load.node].shape;
  return std::ranges::equal(load.at, shape, holds) || holds(offset_of(graph, load), element_count(shape));
}

std::optional<Matrices> matrices_of(const Graph& graph, const Space& space, const Instance& load,
                                    const std::vector<int>& summed, const std::vector<int>& kept,
                                    const std::vector<int>& batch) {
  if (!load.is_load || !load.bounds.empty() || !stays_inside(graph, load)) return std::nullopt;
  const Index offset = offset_of(graph, load);
  const std::optional<Extent> start = start_of(offset).as_extent();
  if (!is_affine(offset) || !start) return std::nullopt;
  const int bytes = byte_size(graph[load.node].dtype);
  const int64_t aligned = 16 / bytes;
  const Extent along = stride_along(space, offset, summed, 0);
  const Extent across = stride_along(space, offset, kept, aligned);
  const bool is_transposed = along != 1;
  if (is_transposed && (across != 1 || bytes != 2)) return std::nullopt;
  const Matrices matrices{load.node, *start, is_transposed ? along : across,
                          stride_along(space, offset, batch, aligned), is_transposed};
  const auto is_stride = [&](Extent stride) { return stride != 0 && stride.factor() % aligned == 0; };
  const bool fits =
      start->factor() % aligned == 0 && is_stride(matrices.line_stride) && is_stride(matrices.batch_stride);
  return fits ? std::optional(matrices) : std::nullopt;
}

/// Whether four threads can hold what is reduced, or parts of it.
bool place_reductions(const Graph& graph, const Space& space, MatmulLayout& layout) {
  const std::optional<std::vector<int>> reduced = reduced_axes(graph, space);
  if (!reduced || reduced->empty()) return reduced.has_value();
  const std::vector<int>& columns = layout.column_axes;
  if (reduced->size() > columns.size()) return false;
  layout.reduced_axes.assign(columns.end() - std::ssize(*reduced), columns.end());
  if (!std::ranges::is_permutation(layout.reduced_axes, *reduced)) return false;
  const Extent length = space.points(*reduced);
  const bool is_row = reduced->size() == columns.size();
  const bool is_short = !is_run_time(length) && fixed(length) <= widest_tile(layout.shape);
  if (is_row && may_reduce_in_parts(graph, space) && !(is_short && fixed(length) <= 2 * kPartSpan)) {
    layout.is_reduced_in_parts = true;
    layout.shape.span = kPartSpan;
    return true;
  }
  if (!is_short) return false;
  const auto padded = static_cast<int64_t>(std::bit_ceil<uint64_t>(fixed(length)));
  layout.shape.span = std::max(padded, kNarrowestSpan);
  return is_row || padded == length;
}

/// Its few threads read an epilogue's tensors slowly, which only a long sum hides.
bool waits_for_epilogue(const Space& space, const Sides& sides) {
  const auto is_large = [&](const Instance& it) { return it.is_load && it.uses == space.tiled_axes(); };
  return sides.depth <= kLongestUnhiddenSum && std::ranges::count_if(space.instances, is_large) > 1;
}

}  // namespace

std::optional<MatmulLayout> matmul_layout(const Graph& graph, const Space& space) {
  if (!space.guards.empty()) return std::nullopt;
  const Sides sides = find_sides(graph, space).value_or(Sides{});
  MatmulLayout layout{.contractions = computed<Contract>(graph, space)};
  const Instance& first = space[layout.contractions[0]];
  std::vector<std::pair<int, const Instance*>> loads;
  for (const int operand : first.operands) loads.emplace_back(operand, &first);
  if (layout.contractions.size() > 1)
    loads.emplace_back(space[layout.contractions[1]].operands[1], &space[layout.contractions[1]]);
  if (!std::ranges::all_of(loads, [&](const auto& load) { return space[load.first].is_load; })) return std::nullopt;
  layout.row_axes = axes_on(sides, Side::Lhs, offset_of(graph, space[loads[0].first]));
  layout.column_axes = axes_on(sides, Side::Rhs, offset_of(graph, space[loads[1].first]));
  layout.batch_axes = axes_on(sides, Side::Both, offset_of(graph, space[loads[0].first]));
  for (const auto& [load, contraction] : loads) {
    const std::optional<Matrices> matrices =
        matrices_of(graph, space, space[load], contraction->own_axes,
                    layout.operands.empty() ? layout.row_axes : layout.column_axes, layout.batch_axes);
    if (!matrices) return std::nullopt;
    layout.operands.push_back(*matrices);
  }
  layout.shape = {cuda_type(graph[layout.operands[0].tensor].dtype),
                  layout.contractions.size() > 1,
                  sides.batch,
                  sides.rows,
                  sides.columns,
                  sides.depth,
                  is_run_time(space.points(space.tiled_axes())),
                  layout.operands[0].is_transposed,
                  layout.operands[1].is_transposed,
                  finishing_instructions(graph, space)};
  const int64_t tiles = sides.batch * ceil_div(sides.rows, 128) * ceil_div(sides.columns, 16);
  const bool fits = std::max({sides.rows, sides.columns, sides.depth, tiles}) < kLargestIndex &&
                    layout.operands.back().is_transposed == layout.shape.is_b_transposed &&
                    !waits_for_epilogue(space, sides) && place_reductions(graph, space, layout);
  return fits ? std::optional(layout) : std::nullopt;
}

}  // namespace kw::sm90
