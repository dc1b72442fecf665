#include "compiler/anchors/attention/attention_loop.h"

#include <limits>

#include "compiler/anchors/attention/hidden_values.h"
#include "compiler/anchors/attention/masks.h"
#include "compiler/anchors/contraction/contraction_cost.h"
#include "compiler/anchors/contraction/widened.h"
#include "compiler/space/gathered.h"

namespace kw {

namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
constexpr double kMatrixShare = 0.4;
constexpr int64_t kWideHead = 128;
/// The first pass over a mask that all rows share takes this many keys at a time.
constexpr int64_t kWidestMask = 1024;
constexpr int64_t kMostKeyParts = 64;
/// Fewer blocks than this take less time than finding which to skip, or than a launch that merges them.
constexpr int64_t kFewestBlocks = 4;

/// The two launches that watch hidden keys take about this long, and read as much as one tile of queries does.
constexpr double kWatchingSeconds = 5e-6;
constexpr int64_t kFewestWatchedQueries = 128;

/// Whether its loop ends at the diagonal, whatever the schedule.
bool skips_freely(const Graph& graph, const Space& space, const AttentionParts& parts) {
  return parts.causality && watch_for(graph, space, parts, parts.causality->adds) == Watch::Nothing;
}

bool is_exact(const Node& contraction) {
  return contraction.dtype == DType::Float32 && contraction.as<Contract>()->precision == Precision::Float32;
}

/// What the dots take the queries, the keys and the values as.
std::array<DType, 3> operand_types(const Graph& graph, const Space& space, const AttentionParts& parts) {
  const Node& result = graph[space[parts.result].node];
  if (!is_exact(result) || !is_exact(graph[space[parts.scores].node]))
    return {result.dtype, result.dtype, result.dtype};
  const auto [query, key] = factor_types(graph, space, parts.query, parts.key);
  const bool has_narrow_values = held_type(graph, space, parts.value) == DType::BFloat16;
  return {query, key, has_narrow_values ? DType::BFloat16 : DType::Float32};
}

int64_t dot_side(const Space& space, int axis) {
  return axis < 0 ? kSmallestDot : std::max(round_up_to_power_of_two(typical(space.axes[axis].extent)), kSmallestDot);
}

class AttentionWriter {
 public:
  AttentionWriter(tile::Builder& builder, const Graph& graph, const Space& space, const AttentionParts& parts,
                  const Schedule& schedule, const std::function<tile::Value(Frame&, int)>& evaluate)
      : b_(builder),
        graph_(graph),
        space_(space),
        parts_(parts),
        node_(graph[space[parts.result].node]),
        precision_(graph[space[parts.scores].node].as<Contract>()->precision),
        weighing_(node_.as<Contract>()->precision),
        rows_(parts.query_axis < 0 ? kSmallestDot : schedule.tilings.back().block),
        keys_(schedule.depth_block),
        depth_(dot_side(space, parts.depth_axis)),
        columns_(dot_side(space, parts.column_axis)),
        types_(operand_types(graph, space, parts)),
        in_thirds_(schedule.in_thirds),
        key_parts_(schedule.key_parts),
        is_causal_(parts.causality && (schedule.skips_keys || skips_freely(graph, space, parts))),
        mask_(schedule.skips_keys ? find_key_mask(graph, space, parts) : std::nullopt),
        evaluate_(evaluate) {}

  State write(Frame frame, const AttentionShare& share) {
    // A lone query fills all the rows of the dots.
    if (parts_.query_axis < 0) frame.bind({parts_.column_axis}, b_.lanes(columns_, 1, 2, "column_lane"));
    State state{b_.constant(kMinusInfinity, DType::Float32, {rows_, 1}), b_.constant(0.0, DType::Float32, {rows_, 1}),
                b_.constant(0.0, DType::Float32, {rows_, columns_})};
    const Extent blocks = tiles_in(space_.axes[parts_.key_axis].extent, keys_);
    const auto at_most_all = [&](const Index& count, const std::string& name) {
      const tile::Value value = b_.cast(b_.affine(count), DType::Int32);
      return b_.name((count - 1).stays_below(blocks) ? value : b_.apply(Op::Min, {value, b_.number(blocks)}), name);
    };
    if (is_causal_ && parts_.causality) {
      const Index seen = share.first_row + parts_.causality->diagonal;
      const tile::Value clear = at_most_all((seen + 1) / keys_, "clear_blocks");
      tile::Value end = at_most_all((seen + rows_ + keys_ - 1) / keys_, "seen_blocks");
      state = loop(frame, state, b_.constant(int64_t{0}, DType::Int32), clear, parts_.causality);
      if (const double hidden = parts_.causality->hidden_score; hidden != kMinusInfinity) {
        const tile::Value outweighs = b_.apply(Op::Lt, {real(hidden / 2), b_.fold(Reducer::Min, state[0], 0)});
        end = b_.name(b_.apply(Op::Where, {outweighs, end, b_.cast(b_.affine(blocks), DType::Int32)}), "needed_blocks");
      }
      state = loop(frame, state, clear, end, std::nullopt);
    } else if (blocks == 1 && !mask_ && key_parts_ == 1) {
      state = at_once(frame);
    } else {
      const auto [first, end] =
          part_of(mask_ ? seen_blocks(frame, *mask_) : Blocks{integer(0), b_.affine(blocks)}, share);
      state = loop(frame, state, first, end, std::nullopt);
    }
    for (tile::Value& part : state) {
      if (parts_.query_axis >= 0) break;
      part = b_.fold(Reducer::Max, part, 0);
      if (!b_[part].shape.empty()) part = b_.reshape(part, {columns_});
    }
    if (key_parts_ > 1) return state;
    tile::Value inverse = b_.apply(Op::Div, {real(1), state[1]});
    if (node_.as<Contract>()->zeroes_masked_rows)
      inverse = b_.apply(Op::Where, {b_.apply(Op::Eq, {state[1], real(0)}), real(0), inverse});
    return {b_.cast(b_.apply(Op::Mul, {state[2], inverse}), node_.dtype)};
  }

 private:
  tile::Value real(double number) { return b_.constant(number, DType::Float32); }
  tile::Value integer(int64_t number) { return b_.constant(number, DType::Int32); }

  /// The first of some blocks of keys, and the one after the last.
  using Blocks = std::pair<tile::Value, tile::Value>;

  Blocks seen_blocks(Frame frame, const KeyMask& mask) {
    const Extent all = space_.axes[parts_.key_axis].extent;
    const bool has_rows = space_[mask.condition].depends_on(parts_.query_axis);
    const int64_t width = has_rows ? keys_ : std::min(kWidestMask, dot_side(space_, parts_.key_axis));
    const FixedShape shape{has_rows ? rows_ : 1, width};
    const Extent steps = tiles_in(all, width);
    const Index step = b_.open_loop(b_.number(steps), steps, "mask_step", {});
    const tile::Value lowest =
        b_.carry(b_.constant(int64_t{std::numeric_limits<int32_t>::max()}, DType::Int32, shape), "lowest");
    const tile::Value highest = b_.carry(b_.constant(int64_t{-1}, DType::Int32, shape), "highest");
    const Index key = step * width + b_.lanes(width, 1, 2, "key_column");
    frame.bind({parts_.key_axis}, key);
    tile::Value is_seen = evaluate_(frame, mask.condition);
    if (!mask.holds_when_seen) is_seen = b_.apply(Op::Not, {is_seen});
    if (const auto is_key = b_.holds(frame.inside({parts_.key_axis}))) is_seen = b_.apply(Op::And, {is_seen, *is_key});
    const tile::Value position = b_.cast(b_.affine(key), DType::Int32);
    b_.set_next(lowest,
                b_.apply(Op::Where, {b_.name(is_seen, "is_seen"), b_.apply(Op::Min, {lowest, position}), lowest}));
    b_.set_next(highest, b_.apply(Op::Where, {is_seen, position, highest}));
    const State ends = b_.close_loop();
    const auto over_tile = [&](Reducer reducer, tile::Value value) {
      return b_.fold(reducer, has_rows ? b_.fold(reducer, value, 1) : value, has_rows ? 0 : 1);
    };
    const tile::Value past = b_.apply(Op::Add, {over_tile(Reducer::Max, ends[1]), integer(keys_)});
    return {b_.name(b_.apply(Op::TruncDiv, {over_tile(Reducer::Min, ends[0]), integer(keys_)}), "first_seen"),
            b_.name(b_.apply(Op::TruncDiv, {past, integer(keys_)}), "end_seen")};
  }

  /// This program's part of them, which may be empty.
  Blocks part_of(const Blocks& all, const AttentionShare& share) {
    if (key_parts_ == 1) return all;
    const Extent blocks = tiles_in(space_.axes[parts_.key_axis].extent, keys_);
    const tile::Value count = b_.apply(Op::Max, {b_.apply(Op::Sub, {all.second, all.first}), integer(0)});
    const tile::Value length =
        mask_ ? b_.name(
                    b_.apply(Op::TruncDiv, {b_.apply(Op::Add, {count, integer(key_parts_ - 1)}), integer(key_parts_)}),
                    "length")
              : b_.number(tiles_in(blocks, key_parts_));
    const tile::Value first =
        b_.name(b_.apply(Op::Add, {all.first, b_.apply(Op::Mul, {b_.affine(share.key_part), length})}), "first_block");
    return {first, b_.name(b_.apply(Op::Min, {b_.apply(Op::Add, {first, length}), all.second}), "end_block")};
  }

  /// What an operand is made from by casts and by masks of rows, which keep its zeros.
  const Instance& source_of_zeros(int instance) const {
    const Instance& it = space_[instance];
    if (!it.is_computed() || !graph_[it.node].is<Map>()) return it;
    if (masks_rows(graph_, it.node)) return source_of_zeros(it.operands[1]);
    return is_read_through(graph_, it.node) ? source_of_zeros(it.operands[0]) : it;
  }

  /// An operand as a matrix, with zeros beyond the end of the axis that the dot sums over.
  tile::Value matrix(Frame& frame, int instance, int summed, const FixedShape& shape, Precision precision) {
    tile::Value value = evaluate_(frame, instance);
    const Instance& source = source_of_zeros(instance);
    if (!source.is_load || as_double(source.fill) != 0 || !source.depends_on(summed))
      value = b_.masked(b_.holds(frame.inside({summed})), value, 0.0);
    const DType dtype = types_.at(instance == parts_.query ? 0 : (instance == parts_.key ? 1 : 2));
    return b_.broadcast(dot_operand(b_, value, dtype, precision), shape);
  }

  tile::Value product(tile::Value a, tile::Value b, Precision precision) {
    return b_[a].dtype == b_[b].dtype ? b_.dot(a, b, std::nullopt, precision, in_thirds_) : mixed_dot(b_, a, b);
  }

  /// The logits and the values of the block of keys at `start`, in which a `settled` mask shows every key.
  std::pair<tile::Value, tile::Value> block(Frame frame, const Index& start, const std::optional<Causality>& settled) {
    frame.bind({parts_.depth_axis}, b_.lanes(depth_, 1, 2, "depth_lane"));
    frame.bind({parts_.key_axis}, start + b_.lanes(keys_, 0, 2, "key_lane"));
    const tile::Value query = matrix(frame, parts_.query, parts_.depth_axis, {rows_, depth_}, precision_);
    const tile::Value key = matrix(frame, parts_.key, parts_.depth_axis, {keys_, depth_}, precision_);
    const tile::Value values = matrix(frame, parts_.value, parts_.key_axis, {keys_, columns_}, weighing_);

    frame.bind({parts_.key_axis}, start + b_.lanes(keys_, 1, 2, "key_column"));
    frame.values[parts_.scores] = {b_.name(product(query, b_.permute(key, {1, 0}), precision_), "scores")};
    if (settled) frame.values[settled->condition] = {b_.constant(int64_t{settled->holds_when_seen}, DType::Bool)};
    const tile::Value logits = b_.masked(b_.holds(frame.inside({parts_.key_axis})),
                                         evaluate_(frame, space_[parts_.result].operands[0]), kMinusInfinity);
    return {b_.name(logits, "logits"), values};
  }

  tile::Value shift_for(tile::Value peak) {
    return b_.name(b_.apply(Op::Where, {b_.apply(Op::Eq, {peak, real(kMinusInfinity)}), real(0), peak}), "shift");
  }

  tile::Value shifted_exp(tile::Value value, tile::Value shift, const std::string& name) {
    return b_.name(b_.apply(Op::Exp, {b_.apply(Op::Sub, {value, shift})}), name);
  }

  /// Keys that fit one block need no running softmax.
  State at_once(const Frame& frame) {
    const auto [logits, values] = block(frame, 0, std::nullopt);
    const tile::Value peak = b_.name(b_.fold(Reducer::Max, logits, 1), "peak");
    const tile::Value weights = shifted_exp(logits, shift_for(peak), "weights");
    const tile::Value narrowed = dot_operand(b_, weights, node_.dtype, weighing_);
    return {peak, b_.name(b_.fold(Reducer::Sum, weights, 1), "total"),
            b_.name(is_exact(node_) ? product(narrowed, values, weighing_)
                                    : b_.dot(narrowed, values, std::nullopt, weighing_),
                    "weighted")};
  }

  /// Over the blocks of keys from `first` to `end`.
  State loop(const Frame& frame, State state, tile::Value first, tile::Value end,
             const std::optional<Causality>& settled) {
    const Extent blocks = tiles_in(space_.axes[parts_.key_axis].extent, keys_);
    const Index step = b_.open_loop(b_.apply(Op::Sub, {end, first}), blocks, "step", {});
    const std::array<std::string, 3> names{"peak", "total", "acc"};
    for (size_t i = 0; i < state.size(); ++i) state[i] = b_.carry(state[i], names.at(i));
    const Index start = tile::Builder::as_index(b_.apply(Op::Add, {first, b_.affine(step)}), blocks) * keys_;

    const auto [logits, values] = block(frame, start, settled);
    const tile::Value peak = b_.name(b_.apply(Op::Max, {state[0], b_.fold(Reducer::Max, logits, 1)}), "new_peak");
    const tile::Value shift = shift_for(peak);
    const tile::Value weights = shifted_exp(logits, shift, "weights");
    const tile::Value fade = shifted_exp(state[0], shift, "fade");
    const tile::Value faded = b_.apply(Op::Mul, {state[2], fade});
    const tile::Value narrowed = dot_operand(b_, weights, node_.dtype, weighing_);
    b_.set_next(state[0], peak);
    b_.set_next(state[1], b_.apply(Op::Add, {b_.apply(Op::Mul, {state[1], fade}), b_.fold(Reducer::Sum, weights, 1)}));
    b_.set_next(state[2], b_.name(is_exact(node_) ? b_.rounded_add(faded, product(narrowed, values, weighing_))
                                                  : b_.dot(narrowed, values, faded, weighing_),
                                  "weighted"));
    return b_.close_loop();
  }

  tile::Builder& b_;
  const Graph& graph_;
  const Space& space_;
  const AttentionParts& parts_;
  const Node& node_;
  Precision precision_;  ///< of the scores
  Precision weighing_;   ///< of their product with the values
  int64_t rows_;
  int64_t keys_;
  int64_t depth_;
  int64_t columns_;
  std::array<DType, 3> types_;
  bool in_thirds_;
  int64_t key_parts_;
  bool is_causal_;
  std::optional<KeyMask> mask_;
  const std::function<tile::Value(Frame&, int)>& evaluate_;
};

/// Each schedule as it is favoured: with its keys in enough parts to fill the chip, and skipping those that are masked.
/// The first also comes with each of these left out.
std::vector<Schedule> with_fewer_keys(const std::vector<Schedule>& plain, const Graph& graph, const Kernel& kernel,
                                      const AttentionParts& parts, const Chip& chip) {
  const Space& space = kernel.space;
  if (skips_freely(graph, space, parts)) return plain;
  const bool has_mask = (parts.causality || find_key_mask(graph, space, parts)) && !overwrites(graph, kernel.root);
  const bool has_many_queries =
      parts.query_axis >= 0 && typical(space.axes[parts.query_axis].extent) >= kFewestWatchedQueries;
  const bool is_decoding = !parts.causality && has_few_queries(space, parts);
  const bool may_split = is_decoding && kernel.side_outputs.empty() && parts.result == space.root;
  std::vector<Schedule> schedules;
  for (const Schedule& given : plain) {
    const int64_t blocks = ceil_div(typical(space.axes[parts.key_axis].extent), given.depth_block);
    Schedule best = given;
    while (may_split && blocks >= kFewestBlocks && 2 * best.key_parts <= std::min(blocks, kMostKeyParts) &&
           2 * best.key_parts * given.programs() <= int64_t{2} * chip.cores) {
      best.key_parts *= 2;
    }
    best.skips_keys = has_mask && (is_decoding ? blocks >= kFewestBlocks * best.key_parts
                                               : has_many_queries && given.estimated_seconds > 4 * kWatchingSeconds);
    schedules.push_back(best);
    if (&given != &plain.front()) continue;
    schedules.emplace_back(best).skips_keys = has_mask && !best.skips_keys;
    if (may_split && blocks > 1) schedules.emplace_back(best).key_parts = best.key_parts > 1 ? best.key_parts / 2 : 2;
    schedules.push_back(given);
  }
  return schedules;
}

}  // namespace

std::vector<Schedule> attention_schedules(const Graph& graph, const Kernel& kernel, const AttentionParts& parts,
                                          const Chip& chip) {
  constexpr int64_t kFewKeys = 384;
  struct Recipe {
    int64_t rows;
    int64_t keys;
    int warps;
    int stages;
  };
  const Space& space = kernel.space;
  const Node& result = graph[space[parts.result].node];
  const int64_t bytes = byte_size(std::ranges::max(operand_types(graph, space, parts), {}, byte_size));
  const int64_t depth = dot_side(space, parts.depth_axis);
  const int64_t columns = dot_side(space, parts.column_axis);
  const double flops =
      2 * static_cast<double>(typical(space.points(space[parts.scores].uses))) * static_cast<double>(depth + columns);
  std::vector<Schedule> schedules;
  std::vector<Recipe> recipes{{128, 64, 8, 3}, {128, 128, 8, 3}, {64, 64, 4, 3}, {128, 64, 4, 3}, {128, 64, 8, 2},
                              {64, 64, 4, 2},  {128, 32, 8, 2},  {64, 32, 4, 2}, {32, 32, 4, 2},  {16, 16, 4, 1}};
  // A short loop is mostly its start and end, which only other programs on the core can hide.
  if (typical(space.axes[parts.key_axis].extent) <= kFewKeys) std::rotate(&recipes[0], &recipes[2], &recipes[3]);
  for (const Recipe& recipe : recipes) {
    const int64_t rows = std::min(recipe.rows, dot_side(space, parts.query_axis));
    const int64_t keys = std::min(recipe.keys, dot_side(space, parts.key_axis));
    // float32 operands are held twice, as their high and low parts.
    const int64_t copies = bytes == 4 ? 2 : 1;
    const int64_t shared =
        bytes * (rows * depth * copies + keys * (depth + columns) * (recipe.stages + 2 * copies - 2));
    const int64_t registers =
        rows * (columns + 2 * keys) * (byte_size(result.dtype) / 2) / (int64_t{32} * recipe.warps);
    if (recipe.stages > 1 && (shared > chip.shared_bytes_per_block || registers > 200)) continue;
    Schedule schedule{
        .warps = rows < 64 ? 4 : std::min<int>(recipe.warps, rows / 16), .stages = recipe.stages, .depth_block = keys};
    for (const int axis : space.tiled_axes()) {
      if (axis != parts.column_axis && axis != parts.query_axis)
        schedule.tilings.push_back({{{axis}, typical(space.axes[axis].extent)}});
    }
    schedule.tilings.push_back({{{parts.column_axis}, typical(space.axes[parts.column_axis].extent)}, columns});
    if (parts.query_axis >= 0)
      schedule.tilings.push_back({{{parts.query_axis}, typical(space.axes[parts.query_axis].extent)}, rows});
    schedule.estimated_seconds = flops / (bytes == 4 ? chip.tf32_flops / 3 : chip.half_flops) / kMatrixShare;
    schedules.push_back(schedule);
    if (!is_exact(result) || bytes < 4) continue;
    // TF32 products need the values transposed on chip, which for wide heads takes longer than bfloat16's extra parts.
    schedule.in_thirds = true;
    schedules.insert(schedules.end() - (columns >= kWideHead ? 1 : 0), std::move(schedule));
  }
  return with_fewer_keys(schedules, graph, kernel, parts, chip);
}

Schedule attention_fallback(const Graph& graph, const Kernel& kernel, const AttentionParts& parts, const Chip& chip) {
  constexpr int64_t kSmallTile = 2048;  // which is quick to compile
  const auto size = [&](const Schedule& it) { return std::max(it.tilings.back().block * it.depth_block, kSmallTile); };
  Schedule schedule = std::ranges::min(attention_schedules(graph, kernel, parts, chip), {}, size);
  schedule.skips_keys = false;
  schedule.key_parts = 1;
  return schedule;
}

State write_attention_loop(tile::Builder& builder, const Graph& graph, const Space& space, const AttentionParts& parts,
                           const Schedule& schedule, const AttentionShare& share, const Frame& frame,
                           const std::function<tile::Value(Frame&, int instance)>& evaluate) {
  return AttentionWriter(builder, graph, space, parts, schedule, evaluate).write(frame, share);
}

}  // namespace kw
