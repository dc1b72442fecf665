#include "compiler/anchors/contraction/dot_loop.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "compiler/anchors/contraction/contraction_cost.h"
#include "compiler/anchors/contraction/contraction_schedules.h"
#include "compiler/anchors/contraction/widened.h"
#include "compiler/space/gathered.h"

namespace kw {

namespace {

/// The matrix unit truncates its sums, so for float32 accuracy it adds up only about this many products at a time.
constexpr int64_t kLongestTruncatedSum = 64;

/// Consecutive summed positions.
struct Slice {
  Index start;
  int64_t size = 0;
};

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// An absent tap is a zero in the dot, which would make NaN of an input that is not finite. So those are summed apart:
/// how many of them meet a tap, and the signs of the infinite ones' products.
enum class Terms { All, Finite, Count, Signs };

class DotWriter {
 public:
  DotWriter(tile::Builder& builder, const Graph& graph, const Space& space, int contraction, const Schedule& schedule,
            const std::vector<Placement>& placements, const std::function<tile::Value(Frame&, int)>& evaluate)
      : b_(builder),
        graph_(graph),
        space_(space),
        contraction_(contraction),
        instance_(space[contraction]),
        node_(graph[instance_.node]),
        how_(*node_.as<Contract>()),
        schedule_(schedule),
        placements_(placements),
        evaluate_(evaluate) {
    for (size_t i = 0; i < schedule.tilings.size(); ++i) {
      const Tiling& tiling = schedule.tilings[i];
      if (tiling.block > 1) tilings_[schedule.gives_rows(tiling.group.side) ? 0 : 1].push_back(i);
    }
    // A thread holds few of a dot's rows and many of its columns. Short reduced groups go where reducing them is
    // cheapest: among the lanes of a warp, or among a thread's own registers.
    for (const int operand : {0, 1}) {
      std::stable_partition(tilings_[operand].begin(), tilings_[operand].end(), [&](size_t i) {
        const Tiling& tiling = schedule.tilings[i];
        return (tiling.group.is_reduced && tiling.block <= 8) == (operand == 1);
      });
    }
  }

  tile::Value write(const Frame& frame) {
    const auto sum = [&](Terms terms) {
      terms_ = terms;
      return schedule_.is_unrolled ? unrolled(frame) : looped(frame);
    };
    if (!schedule_.is_fallback || !has_absent_taps(node_)) return in_tile_axes(sum(Terms::All));
    const tile::Value finite = sum(Terms::Finite);
    const tile::Value count = b_.name(sum(Terms::Count), "not_finite");
    const tile::Value signs = b_.name(sum(Terms::Signs), "signs");
    const tile::Value agreed = b_.masked(b_.apply(Op::Eq, {b_.apply(Op::Abs, {signs}), count}), signs, 0.0);
    const tile::Value infinite = b_.apply(Op::Mul, {agreed, b_.constant_like(agreed, kInfinity)});
    const tile::Value has_none = b_.apply(Op::Eq, {count, b_.constant_like(count, 0.0)});
    return in_tile_axes(b_.apply(Op::Add, {finite, b_.masked(b_.apply(Op::Not, {has_none}), infinite, 0.0)}));
  }

  State write_with_twin(DotWriter& twin, const Frame& frame) {
    const Extent blocks = tiles_in(space_.points(instance_.own_axes), schedule_.depth_block);
    const FixedShape shape{element_count(blocks_of(0)), element_count(blocks_of(1))};
    const Slice slice{b_.open_loop(if_needed(frame, b_.number(blocks)), blocks, "k_step", {}) * schedule_.depth_block,
                      schedule_.depth_block};
    for (DotWriter* each : {this, &twin}) {
      const tile::Value total = b_.carry(b_.constant(0.0, node_.dtype, shape), "acc");
      b_.set_next(total, each->multiply(frame, each->instance_.own_axes, {slice}, total));
    }
    State sums = b_.close_loop();
    for (tile::Value& sum : sums) sum = in_tile_axes(sum);
    return sums;
  }

 private:
  /// `steps`, or one in a program that throws all its sums away, as one does whose tile of a group is unused. With
  /// none, ptxas unrolls the loop behind a branch, and may then read the sums before it has waited for the last dot.
  tile::Value if_needed(Frame frame, tile::Value steps) {
    const std::optional<int> condition = condition_of_use(graph_, space_, contraction_);
    const auto varies = [&](const Tiling& tiling) {
      return (tiling.block > 1 || tiling.steps > 1) &&
             std::ranges::any_of(tiling.group.axes, [&](int axis) { return space_[*condition].depends_on(axis); });
    };
    const auto differs = [&](int twin) { return condition_of_use(graph_, space_, twin) != condition; };
    if (!condition || std::ranges::any_of(schedule_.tilings, varies) ||
        std::ranges::any_of(computed<Contract>(graph_, space_), differs)) {
      return steps;
    }
    return b_.name(b_.masked(evaluate_(frame, *condition), steps, int64_t{1}), "k_steps");
  }

  FixedShape blocks_of(int operand) const {
    FixedShape blocks;
    for (const size_t i : tilings_[operand]) blocks.push_back(schedule_.tilings[i].block);
    return blocks;
  }

  tile::Value unrolled(const Frame& frame) {
    std::optional<tile::Value> total;
    std::vector<Slice> slices;
    const int64_t depth = fixed(space_.points(instance_.own_axes));
    int64_t start = 0;
    int64_t added = 0;
    for (const int64_t size : unrolled_blocks(depth, schedule_.depth_block)) {
      slices.push_back({start, size});
      start += size;
      if (start < depth && (start - added < kLongestTruncatedSum || depth - start <= kSmallestDot)) continue;
      total = multiply(frame, instance_.own_axes, std::exchange(slices, {}), total);
      added = start;
    }
    return total.value_or(-1);
  }

  /// The first position of a narrowed axis at which its bound holds, and how many follow.
  std::pair<tile::Value, tile::Value> range_of(const Frame& frame, const Narrowed& narrowed) {
    const int64_t extent = fixed(space_.axes[narrowed.axis].extent);
    const int64_t factor = fixed(narrowed.bound.value.factor_of(narrowed.axis));
    const Index rest = frame.at(narrowed.bound.value - Index::variable(narrowed.axis, extent) * factor);
    const Index room = Index(narrowed.bound.limit) - 1 - rest;
    const Index low = (factor > 0 ? rest / factor : room / -factor) * -1;
    const Index high = (factor > 0 ? room / factor : rest / -factor) + 1;
    const tile::Value first = low.range().high <= 0 ? b_.number(0) : b_.apply(Op::Max, {b_.affine(low), b_.number(0)});
    const tile::Value end =
        high.range().low >= extent ? b_.number(extent) : b_.apply(Op::Min, {b_.affine(high), b_.number(extent)});
    return {b_.name(first, "first_tap"),
            b_.name(b_.apply(Op::Max, {b_.apply(Op::Sub, {end, first}), b_.number(0)}), "taps")};
  }

  tile::Value looped(Frame frame) {
    const std::vector<Narrowed> narrowed = narrowed_axes(space_, contraction_, schedule_);
    const std::vector<int> inner(instance_.own_axes.begin() + static_cast<int>(narrowed.size()),
                                 instance_.own_axes.end());
    const Extent blocks = tiles_in(space_.points(inner), schedule_.depth_block);
    std::vector<std::pair<tile::Value, tile::Value>> ranges;
    tile::Value count = b_.number(blocks);
    Extent most = blocks;
    for (const Narrowed& axis : narrowed) {
      ranges.push_back(range_of(frame, axis));
      count = b_.apply(Op::Mul, {count, ranges.back().second});
      most *= space_.axes[axis.axis].extent;
    }
    const FixedShape shape{element_count(blocks_of(0)), element_count(blocks_of(1))};
    const Index step = b_.open_loop(if_needed(frame, count), most, "k_step", {});
    const tile::Value total = b_.carry(b_.constant(0.0, node_.dtype, shape), "acc");
    tile::Value outer = b_.affine(step / blocks);
    for (size_t i = narrowed.size(); i-- > 0;) {
      const auto [first, taps] = ranges[i];
      const tile::Value tap = b_.apply(Op::Add, {first, i == 0 ? outer : b_.apply(Op::Fmod, {outer, taps})});
      frame.bind({narrowed[i].axis},
                 tile::Builder::as_index(b_.name(tap, "tap"), space_.axes[narrowed[i].axis].extent));
      outer = b_.apply(Op::TruncDiv, {outer, taps});
    }
    b_.set_next(total, multiply(frame, inner, {{step % blocks * schedule_.depth_block, schedule_.depth_block}}, total));
    return b_.close_loop()[0];
  }

  /// An NPU moves a tile quickly only if its last axis is the contiguous one.
  bool is_depth_last(int operand, const Instance& source) const {
    if (!schedule_.moves_boxes || !source.is_load) return !schedule_.moves_boxes || operand == 0;
    const Index offset = flatten(source.at, graph_[source.node].shape);
    return std::none_of(tilings_[operand].begin(), tilings_[operand].end(),
                        [&](size_t i) { return offset.factor_of(schedule_.tilings[i].group.axes.back()) == 1; });
  }

  /// What an operand brings to the terms that are being summed.
  tile::Value factor_of(const Frame& frame, const Instance& source, tile::Value value, bool is_input) {
    const auto number = [&](double it) { return b_.constant(it, DType::Float32); };
    const auto one_if = [&](Op op, tile::Value a, tile::Value b) {
      return b_.cast(b_.apply(op, {a, b}), DType::Float32);
    };
    if (terms_ == Terms::Signs) {
      const Op op = is_input ? Op::Le : Op::Lt;
      const double limit = is_input ? kInfinity : 0;
      return b_.apply(Op::Sub, {one_if(op, number(limit), value), one_if(op, value, number(-limit))});
    }
    if (!is_input)
      return terms_ == Terms::Finite ? value : b_.masked(b_.holds(frame.at(source.bounds)), number(1), 0.0);
    const tile::Value is_finite = b_.apply(Op::Lt, {b_.apply(Op::Abs, {value}), number(kInfinity)});
    return terms_ == Terms::Finite ? b_.masked(is_finite, value, 0.0)
                                   : b_.apply(Op::Where, {is_finite, number(0), number(1)});
  }

  DType factor_type(int side) const {
    const bool may_narrow = is_full_float32(graph_, node_) && instance_.operands.size() == 2 && terms_ == Terms::All &&
                            !schedule_.moves_boxes;
    return may_narrow ? factor_types(graph_, space_, instance_.operands[0], instance_.operands[1]).at(side)
                      : graph_[node_.operands[0]].dtype;
  }

  /// Operand 0 of the dot is [rows, size] and operand 1 is [size, columns].
  tile::Value matrix(Frame frame, int operand, bool is_correction, const std::vector<int>& summed, const Slice& slice) {
    const auto& [start, size] = slice;
    const int instance = instance_.operands[(schedule_.is_swapped ? 1 - operand : operand) + (is_correction ? 2 : 0)];
    const FixedShape blocks = blocks_of(operand);
    const int depth_axis = is_depth_last(operand, space_[instance]) ? 1 : 0;
    const Coordinates lanes =
        unflatten(b_.lanes(element_count(blocks), 1 - depth_axis, 2, "dot_lane"), extents_of(blocks));
    frame.values.clear();
    for (size_t i = 0; i < blocks.size(); ++i) {
      const size_t tiling = tilings_[operand][i];
      frame.bind(schedule_.tilings[tiling].group.axes, placements_[tiling].origin + lanes[i]);
    }
    // A slice that straddles taps is one value, so that neighbouring taps are still seen to be contiguous.
    const Index position = start + b_.lanes(size, depth_axis, 2, "k_lane");
    const bool straddles = !summed.empty() && is_at_most(space_.axes[summed.back()].extent, size - 1);
    frame.bind(summed, straddles ? b_.named(position, "k") : position);
    tile::Value value = evaluate_(frame, instance);
    const Instance& source = space_[instance];
    const bool is_zero_outside = source.is_load && as_double(source.fill) == 0 &&
                                 (summed.empty() || std::any_of(summed.begin(), summed.end(), [&](int axis) {
                                    return std::count(source.uses.begin(), source.uses.end(), axis) > 0;
                                  }));
    if (!is_zero_outside) value = b_.masked(b_.holds(frame.inside(summed)), value, 0.0);
    if (terms_ != Terms::All)
      value = factor_of(frame, source, b_.cast(value, DType::Float32), instance == instance_.operands[0]);
    FixedShape shape(2, element_count(blocks));
    shape[depth_axis] = size;
    if (!how_.is_rounded.at(schedule_.is_swapped ? 1 - operand : operand))
      value = dot_operand(b_, value, factor_type(schedule_.is_swapped ? 1 - operand : operand), how_.precision);
    value = b_.broadcast(value, shape);
    return operand == depth_axis ? b_.permute(value, {1, 0}) : value;
  }

  /// `total` plus the products at these summed positions.
  tile::Value multiply(const Frame& frame, const std::vector<int>& summed, const std::vector<Slice>& slices,
                       std::optional<tile::Value> total) {
    const bool is_split = instance_.operands.size() == 4;
    const DType given = graph_[node_.operands[0]].dtype;
    // Sums of FP8 keep only about 14 bits.
    const bool is_exact =
        is_split || given == DType::Float8 || (!schedule_.moves_boxes && is_full_float32(graph_, node_));
    std::optional<tile::Value> sum = is_exact ? std::nullopt : total;
    const auto add = [&](const Slice& slice, bool corrects_rows, bool corrects_columns) {
      const tile::Value a = matrix(frame, 0, corrects_rows, summed, slice);
      const tile::Value b = matrix(frame, 1, corrects_columns, summed, slice);
      if (b_[a].dtype == b_[b].dtype) {
        sum = b_.name(b_.dot(a, b, sum, how_.precision), is_exact ? "product" : "acc");
      } else {
        const tile::Value product = b_.name(mixed_dot(b_, a, b), "product");
        sum = sum ? b_.rounded_add(*sum, product) : product;
      }
    };
    // The small terms go first, while the sum is still small enough to hold their last bits.
    for (const Slice& slice : is_split ? slices : std::vector<Slice>{}) {
      add(slice, true, false);
      add(slice, false, true);
    }
    for (const Slice& slice : slices) add(slice, false, false);
    return is_exact && total ? b_.name(b_.rounded_add(*total, sum.value_or(-1)), "acc") : sum.value_or(-1);
  }

  tile::Value in_tile_axes(tile::Value sum) {
    FixedShape shape;
    std::vector<int> order(tilings_[0].size() + tilings_[1].size());
    for (const int operand : {0, 1}) {
      for (const size_t i : tilings_[operand]) {
        order[placements_[i].tile_axis] = static_cast<int>(shape.size());
        shape.push_back(schedule_.tilings[i].block);
      }
    }
    return b_.permute(b_.reshape(sum, shape), order);
  }

  tile::Builder& b_;
  const Graph& graph_;
  const Space& space_;
  int contraction_;
  Terms terms_ = Terms::All;
  const Instance& instance_;
  const Node& node_;
  const Contract& how_;
  const Schedule& schedule_;
  const std::vector<Placement>& placements_;
  const std::function<tile::Value(Frame&, int)>& evaluate_;
  std::array<std::vector<size_t>, 2> tilings_;  ///< of the dot's rows and of its columns, most significant first
};

}  // namespace

tile::Value dot_operand(tile::Builder& builder, tile::Value value, DType given, Precision precision) {
  if (given != DType::Float32 || precision == Precision::Float32) return builder.cast(value, given);
  if (precision != Precision::Tf32)
    return builder.cast(value, precision == Precision::Float16 ? DType::Float16 : DType::BFloat16);
  // The matrix unit would truncate. Rounding NaN's bits could carry into the sign, so it is passed through.
  const tile::Value bits =
      builder.apply(Op::Add, {builder.bitcast(value, DType::Int32), builder.constant(kTf32Half, DType::Int32)});
  const tile::Value nearest =
      builder.bitcast(builder.apply(Op::And, {bits, builder.constant(kTf32Mask, DType::Int32)}), DType::Float32);
  return builder.name(builder.apply(Op::Where, {builder.apply(Op::Eq, {value, value}), nearest, value}), "rounded");
}

State write_dot_loop(tile::Builder& builder, const Graph& graph, const Space& space,
                     const std::vector<int>& contractions, const Schedule& schedule,
                     const std::vector<Placement>& placements, const Frame& frame,
                     const std::function<tile::Value(Frame&, int instance)>& evaluate) {
  DotWriter first(builder, graph, space, contractions[0], schedule, placements, evaluate);
  if (contractions.size() == 1) return {first.write(frame)};
  DotWriter second(builder, graph, space, contractions[1], schedule, placements, evaluate);
  return first.write_with_twin(second, frame);
}

}  // namespace kw
