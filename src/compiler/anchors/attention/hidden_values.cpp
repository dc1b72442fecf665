#include "compiler/anchors/attention/hidden_values.h"

#include <algorithm>

#include "compiler/anchors/attention/masks.h"

namespace kw {

bool has_few_queries(const Space& space, const AttentionParts& parts) {
  constexpr int64_t kFewQueries = 16;
  return parts.query_axis < 0 || is_at_most(space.axes[parts.query_axis].extent, kFewQueries);
}

Watch watch_for(const Graph& graph, const Space& space, const AttentionParts& parts, bool adds) {
  if (adds) return Watch::KeysAndValues;
  // Of scaled_dot_product_attention's masks only is_causal replaces scores, and there PyTorch's own kernels skip keys.
  return graph[space[parts.result].node].as<Contract>()->zeroes_masked_rows ? Watch::Nothing : Watch::Values;
}

Watch watch_for(const Graph& graph, const Space& space, const AttentionParts& parts, const Schedule& schedule) {
  if (!schedule.skips_keys || has_few_queries(space, parts)) return Watch::Nothing;
  const std::optional<KeyMask> mask = parts.causality ? std::nullopt : find_key_mask(graph, space, parts);
  return watch_for(graph, space, parts, mask ? mask->adds : parts.causality && parts.causality->adds);
}

Watching watching(const Graph& graph, const Kernel& kernel, const AttentionParts& parts, Watch watch,
                  const Names& names, const Chip& chip) {
  constexpr int64_t kKeys = 32;
  const Space& space = kernel.space;
  std::vector<int> heads = space.tiled_axes();
  std::erase_if(heads, [&](int axis) {
    return axis == parts.column_axis || !(space[parts.key].depends_on(axis) || space[parts.value].depends_on(axis));
  });
  const Shape counts{space.points(heads), tiles_in(space.axes[parts.key_axis].extent, kKeys)};
  const Extent blocks = element_count(counts);
  const int64_t grid = std::min<int64_t>(typical(blocks), int64_t{7} * chip.cores);

  tile::Builder b;
  Evaluator::Buffers buffers;
  const Kernel reader{kernel.root};
  Evaluator evaluator(b, buffers, graph, reader, space, names, {});
  Frame frame(b, graph, space);
  const Index program = b.program_id(grid);
  const tile::Value zero = b.constant(0.0, DType::Float32);
  const Index turn = b.open_loop(b.name(b.affine((Index(blocks) + grid - 1 - program) / grid), "turns"),
                                 tiles_in(blocks, grid), "turn", {.may_not_run = true});
  const tile::Value before = b.carry(zero, "total");
  const Coordinates at =
      unflatten(tile::Builder::as_index(b.name(b.affine(turn * grid + program), "block"), blocks), counts);
  frame.bind(heads, at[0]);
  frame.bind({parts.key_axis}, at[1] * kKeys + b.lanes(kKeys, 0, 2, "key_lane"));
  tile::Value total = before;
  const auto add = [&](int operand, int axis) {
    const int64_t width = std::max<int64_t>(round_up_to_power_of_two(fixed(space.axes[axis].extent)), 2);
    frame.bind({axis}, b.lanes(width, 1, 2, "lane"));
    const tile::Value value = b.cast(evaluator.value(frame, operand), DType::Float32);
    const tile::Value nothing =
        b.masked(b.holds(frame.inside({parts.key_axis, axis})), b.apply(Op::Sub, {value, value}), 0.0);
    total = b.apply(Op::Add,
                    {total, b.fold(Reducer::Sum, b.fold(Reducer::Sum, b.broadcast(nothing, {kKeys, width}), 1), 0)});
  };
  if (watch == Watch::KeysAndValues) add(parts.key, parts.depth_axis);
  add(parts.value, parts.column_axis);
  b.set_next(before, total);
  const tile::Value is_spoilt = b.apply(Op::Ne, {b.close_loop()[0], zero});
  const tile::Buffer misfits{"not_finite", {grid}};
  b.store(b.buffer(misfits), {program}, {}, b.cast(is_spoilt, DType::Float32));
  Watching found{std::move(b).finish(), misfits};
  found.program.warps = 4;
  tile::verify(found.program);
  return found;
}

}  // namespace kw
