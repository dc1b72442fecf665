#include "compiler/anchors/contraction/pack.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/ir/value.h"
#include "compiler/space/sides.h"

namespace kw {

namespace {

constexpr int kSignificandBits = 23;
constexpr int kExponentBias = 127;
/// Scales stay within 2^±45, so that the product of two is still a normal float32.
constexpr int kWidestExponent = 45;
constexpr int64_t kWordsInVector = 4;
constexpr int64_t kSampleRuns = 64;
constexpr int64_t kSampleRun = 32;
constexpr int64_t kLargestUnsampled = 16384;
constexpr int64_t kSmallestTally = 1024;
constexpr int64_t kMostTallies = 16384;
/// Activations are often sparse, so only a row with as few values as this counts as picking.
constexpr int64_t kFewestActivations = 32;

/// An operand with its axes in packed order.
struct Layout {
  std::vector<int> order;
  Shape shape;
  Access access;
  int first_summed = 0;  ///< a scale is shared along this axis and all later ones

  int rank() const { return static_cast<int>(shape.size()); }
  Extent count_from(int axis) const { return element_count(std::span(shape).subspan(axis)); }
};

struct Packed {
  std::vector<NodeId> halves;  ///< the rounded values, then what the rounding lost
  Value scale;                 ///< of the contraction's shape
  Value misfit;
};

/// Each program of the fallback reads them all.
bool are_few_tallies(Extent count) { return typical(count) <= kMostTallies; }

/// Many are stored first: in a loop over them, a packing kernel takes up to twice as long.
Value with_few_tallies(Value tallies) {
  if (are_few_tallies(element_count(tallies.shape()))) return tallies;
  const NodeId stored = tallies.builder().add({Copy{}, {tallies.id()}, tallies.shape(), tallies.dtype()});
  return tallies.sibling(stored).reduced(Reducer::Max, axis_range(0, tallies.rank()));
}

int last_summed(const Contract& how) {
  int last = static_cast<int>(how.summed.size()) - 1;
  while (last > 0 && how.summed[last] == 1) --last;
  return last;
}

Layout layout_of(const Shape& shape, const Access& access, int rank, int innermost) {
  Layout layout{axis_range(0, static_cast<int>(shape.size())), {}, {{}, access.bounds}};
  const auto is_summed = [&](int axis) {
    const std::vector<int> variables = access.coordinates[axis].variables();
    return !variables.empty() && variables.back() >= rank;
  };
  std::stable_partition(layout.order.begin(), layout.order.end(),
                        [&](int axis) { return !access.coordinates[axis].uses(innermost); });
  layout.first_summed =
      static_cast<int>(std::find_if(layout.order.begin(), layout.order.end(), is_summed) - layout.order.begin());
  for (const int axis : layout.order) {
    layout.shape.push_back(shape[axis]);
    layout.access.coordinates.push_back(access.coordinates[axis]);
  }
  return layout;
}

/// Whether the summed axis `innermost` is all of the layout's last axis and nothing else.
bool spans_last_axis(const Layout& layout, int innermost, Extent extent) {
  const Access& access = layout.access;
  const auto uses = [&](const Index& index) { return index.uses(innermost); };
  return layout.rank() > 0 && access.coordinates.back().as_variable() == innermost && layout.shape.back() == extent &&
         std::count_if(access.coordinates.begin(), access.coordinates.end(), uses) == 1 &&
         std::none_of(access.bounds.begin(), access.bounds.end(), [&](const Bound& it) { return uses(it.value); });
}

/// The operand in packed order, with zeros where its last axis has grown.
Value laid_out(Value operand, const Layout& layout) {
  return layout.rank() == 0 ? operand
                            : operand.permuted(layout.order).sliced(layout.rank() - 1, 0, layout.shape.back());
}

/// Short runs from all over each image, for a scale that costs no pass over the operand.
Value sample_of(Value operand, const Layout& layout) {
  std::vector<int> shared(layout.order.begin() + layout.first_summed, layout.order.end());
  std::sort(shared.begin(), shared.end());
  Shape extents;
  for (const int axis : shared) extents.push_back(operand.extent(axis));
  Shape shape(layout.shape.begin(), layout.shape.begin() + layout.first_summed);
  shape.insert(shape.end(), {kSampleRuns, kSampleRun});
  const Coordinates axes = axes_of(shape);
  const int64_t stride = (fixed(element_count(extents)) - kSampleRun) / (kSampleRuns - 1);
  const Coordinates within = unflatten(axes[shape.size() - 2] * stride + axes.back(), extents);
  Coordinates at(operand.rank());
  for (int i = 0; i < layout.first_summed; ++i) at[layout.order[i]] = axes[i];
  for (size_t i = 0; i < shared.size(); ++i) at[shared[i]] = within[i];
  return operand.viewed(shape, {at});
}

Value largest_of(Value values, int first_summed) {
  return map(Op::Abs, values).reduced(Reducer::Max, axis_range(first_summed, values.rank()));
}

/// The power of two which, divided out, puts `largest` in [2^exponent, 2^(exponent + 1)).
Value scale_of(Value largest, int exponent) {
  const Value biased =
      map(Op::ShiftRight, where(equal(largest, 0), 1, largest).bits_as(DType::Int32), kSignificandBits);
  const Value clamped = clamp(biased, kExponentBias - kWidestExponent, kExponentBias + kWidestExponent);
  return map(Op::ShiftLeft, clamped - exponent, kSignificandBits).bits_as(DType::Float32);
}

/// A few tiny values may lose bits in packing, as the many large ones of their row outweigh them in every sum. That
/// fails where the other operand has a row of mostly zeros, which may pick the tiny ones out.
struct Tolerance {
  int64_t fewest = 0;      ///< a row that is not all zeros must have more values than this that keep their bits
  bool keeps_all = false;  ///< none may vanish: the other operand is an image, whose windows are not counted
};

Tolerance tolerance_of(const Node& exact, bool is_lhs) {
  const Contract& how = *exact.as<Contract>();
  const int64_t depth = fixed(element_count(how.summed));
  if (is_windowed(how.lhs, exact.shape.size())) return is_lhs ? Tolerance{} : Tolerance{depth / 8, true};
  return {is_lhs ? std::min(depth / 16, kFewestActivations) : depth / 16};
}

/// Weights whose sum is positive if a value is not finite, if more than one nonzero value in 16 is below `smallest`,
/// where underflow starts to cost bits, or if more than one in 256 has vanished.
Value misfit_of(Value values, Value kept, double smallest, bool keeps_all) {
  const double infinity = std::numeric_limits<double>::infinity();
  const Value size = map(Op::Abs, kept);
  const Value vanished = where(equal(values, 0), values.constant(0.0), keeps_all ? infinity : 255);
  return where(less(size, smallest), where(less(size, std::ldexp(1, keeps_all ? -18 : -24)), vanished, 15),
               where(less(size, infinity), size.constant(-1.0), infinity));
}

Packed pack(Value operand, const Layout& layout, const Shape& result_shape, bool splits, const Tolerance& tolerance) {
  const Value values = laid_out(operand, layout);
  const int64_t row_length = fixed(layout.count_from(layout.first_summed));
  const bool samples = is_windowed(layout.access, result_shape.size()) && row_length > kLargestUnsampled;
  Shape scale_shape = layout.shape;
  std::fill(scale_shape.begin() + layout.first_summed, scale_shape.end(), 1);
  // The largest value lands below 2^15. A sample's lands lower, to leave room for those that it missed.
  const Value largest = largest_of(samples ? sample_of(operand, layout) : values, layout.first_summed);
  const Value scale = scale_of(largest, samples ? (splits ? 11 : 8) : 14);
  const Value inverse = ((2 * kExponentBias << kSignificandBits) - scale.bits_as(DType::Int32)).bits_as(DType::Float32);
  const Value scaled = values * inverse.reshaped(scale_shape);

  const Value high = scaled.to(DType::Float16);
  std::vector<NodeId> halves{high.id()};
  Value kept = high.widened();
  if (splits) {
    const Value low = (scaled - kept).to(DType::Float16);
    halves.push_back(low.id());
    kept = kept + low.widened();
  }

  int first_tallied = samples ? layout.rank() - 1 : layout.first_summed;
  while (first_tallied > layout.first_summed && fixed(layout.count_from(first_tallied)) < kSmallestTally)
    --first_tallied;
  Value weights = misfit_of(values, kept, std::ldexp(1, splits ? -4 : -14), tolerance.keeps_all && !samples);
  if (tolerance.fewest > 0) {
    const double share = (static_cast<double>(tolerance.fewest) + 0.5) / static_cast<double>(row_length);
    weights = weights + where(equal(largest, 0), largest.constant(0.0), share).reshaped(scale_shape);
  }
  const Value misfit = with_few_tallies(weights.sum(axis_range(first_tallied, layout.rank())));

  Access row{Coordinates(layout.rank())};
  for (int axis = 0; axis < layout.first_summed; ++axis) {
    row.coordinates[axis] = layout.access.coordinates[axis];
    row.bounds.push_back({row.coordinates[axis], layout.shape[axis]});
  }
  return {halves, scale.reshaped(scale_shape).viewed(result_shape, row), misfit};
}

/// Has `how` read the packed layouts, which it returns. Zeros round the innermost summed axis up to a whole `vector`.
std::array<Layout, 2> read_packed(const Builder& builder, const Node& contraction, Contract& how, int64_t vector) {
  const int rank = static_cast<int>(contraction.shape.size());
  const int last = last_summed(how);
  const int innermost = rank + last;
  std::array layouts{layout_of(builder[contraction.operands[0]].shape, how.lhs, rank, innermost),
                     layout_of(builder[contraction.operands[1]].shape, how.rhs, rank, innermost)};
  const auto spans = [&](const Layout& layout) { return spans_last_axis(layout, innermost, how.summed[last]); };
  if (std::all_of(layouts.begin(), layouts.end(), spans)) {
    how.summed[last] = ceil_div(fixed(how.summed[last]), vector) * vector;
    for (Layout& layout : layouts) {
      layout.shape.back() = how.summed[last];
      layout.access.coordinates.back() = Index::variable(innermost, how.summed[last]);
    }
  }
  how.lhs = layouts[0].access;
  how.rhs = layouts[1].access;
  how.is_packed = true;
  return layouts;
}

/// As dot_operand rounds.
Value rounded_to_tf32(Value values) {
  const Value bits = map(Op::And, values.bits_as(DType::Int32) + kTf32Half, kTf32Mask);
  return where(equal(values, values), bits.bits_as(DType::Float32), values);
}

}  // namespace

NodeId unless_not_finite(Builder& builder, NodeId fast, const Node& exact) {
  const Value input = Value(builder, exact.operands[0]).widened();
  int first = 0;
  for (Extent tallies = 1; first + 1 < input.rank(); ++first) {
    tallies *= input.extent(first);
    if (!are_few_tallies(tallies)) break;
  }
  const Value is_finite = less(map(Op::Abs, input), std::numeric_limits<double>::infinity());
  const Value misfit = where(is_finite, input.constant(0.0), 1).reduced(Reducer::Max, axis_range(first, input.rank()));
  return builder.add({Guarded{}, {fast, builder.add(exact), misfit.id()}, exact.shape, exact.dtype});
}

bool is_guarded_when_packed(DType operands, Precision precision) {
  return operands == DType::Float32 && precision <= Precision::Tf32;
}

bool can_pack(const Graph& graph, NodeId contraction) {
  const Node& node = graph[contraction];
  const Contract& how = *node.as<Contract>();
  const int rank = static_cast<int>(node.shape.size());
  const auto has_fixed_rows = [&](NodeId operand, const Access& access) {
    const Layout layout = layout_of(graph[operand].shape, access, rank, rank + last_summed(how));
    return !is_run_time(layout.count_from(layout.first_summed));
  };
  // Only float32 has a scale for each row.
  const bool has_scales = graph[node.operands[0]].dtype == DType::Float32;
  return (!has_scales || (has_fixed_rows(node.operands[0], how.lhs) && has_fixed_rows(node.operands[1], how.rhs))) &&
         !is_run_time(element_count(how.summed));
}

bool has_packed_lhs(const Graph& graph, NodeId contraction) {
  const Node& node = graph[contraction];
  const Contract& how = *node.as<Contract>();
  return flatten(how.lhs.coordinates, graph[node.operands[0]].shape)
             .factor_of(static_cast<int>(node.shape.size()) + last_summed(how)) == 1;
}

Node arranged_contraction(Builder& builder, const Node& contraction, bool rounds_lhs) {
  Node node = contraction;
  Contract& how = std::get<Contract>(node.operation);
  const std::array<Layout, 2> layouts = read_packed(builder, contraction, how, kWordsInVector);
  for (const size_t i : {1, 0}) {
    Value operand = laid_out({builder, node.operands[i]}, layouts.at(i));
    how.is_rounded.at(i) =
        how.precision == Precision::Tf32 && (i == 1 || rounds_lhs || operand.id() != node.operands[i]);
    node.operands[i] = (how.is_rounded.at(i) ? rounded_to_tf32(operand) : operand).id();
  }
  return node;
}

NodeId packed_contraction(Builder& builder, const Node& contraction, const Node& exact) {
  Contract how = *contraction.as<Contract>();
  const Value lhs(builder, contraction.operands[0]);
  const Value rhs(builder, contraction.operands[1]);
  const bool is_short = is_at_most(how.summed[last_summed(how)], 4) && how.anchor == Anchor::Tiles;
  const std::array<Layout, 2> layouts =
      read_packed(builder, contraction, how, lhs.dtype() == DType::Float8 ? 16 : (is_short ? 4 : 8));
  const Layout& left = layouts[0];
  const Layout& right = layouts[1];
  const auto contract = [&](std::vector<NodeId> operands) {
    return Value(builder, builder.add({how, std::move(operands), contraction.shape, contraction.dtype}));
  };

  if (!is_guarded_when_packed(lhs.dtype(), how.precision)) {
    const DType lowered = how.precision == Precision::Float16 ? DType::Float16 : DType::BFloat16;
    const DType dtype = lhs.dtype() == DType::Float32 ? lowered : lhs.dtype();
    return contract({laid_out(lhs, left).to(dtype).id(), laid_out(rhs, right).to(dtype).id()}).id();
  }
  const bool splits = how.precision == Precision::Float32;
  if (splits && how.anchor == Anchor::MatmulTemplate) {
    // The larger operand stays float32, unless it would have to be copied for that.
    const auto saved = [](Value operand, const Layout& layout) {
      return laid_out(operand, layout).id() == operand.id() ? typical(element_count(operand.shape())) : 0;
    };
    const bool swaps = saved(rhs, right) > saved(lhs, left);
    if (swaps) std::swap(how.lhs, how.rhs);
    const Packed b =
        pack(swaps ? lhs : rhs, swaps ? left : right, contraction.shape, splits, tolerance_of(exact, swaps));
    const Value fast =
        contract({laid_out(swaps ? rhs : lhs, swaps ? right : left).id(), b.halves[0], b.halves[1]}) * b.scale;
    return builder.add(
        {Guarded{}, {fast.id(), builder.add(exact), b.misfit.id()}, contraction.shape, contraction.dtype});
  }
  const Packed a = pack(lhs, left, contraction.shape, splits, tolerance_of(exact, true));
  const Packed b = pack(rhs, right, contraction.shape, splits, tolerance_of(exact, false));
  std::vector<NodeId> operands;
  for (size_t half = 0; half < a.halves.size(); ++half)
    operands.insert(operands.end(), {a.halves[half], b.halves[half]});
  const Value fast = contract(operands) * a.scale * b.scale;
  return builder.add(
      {Guarded{}, {fast.id(), builder.add(exact), a.misfit.id(), b.misfit.id()}, contraction.shape, contraction.dtype});
}

}  // namespace kw
