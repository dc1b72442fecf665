#include "compiler/plan/pack.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "compiler/plan/sides.h"

namespace kw {

namespace {

constexpr int kSignificandBits = 23;
constexpr int64_t kExponentBias = 127;
/// Scales stay within 2^±45, so that the product of two is still a normal float32.
constexpr int kWidestExponent = 45;
constexpr int64_t kSampleRuns = 64;
constexpr int64_t kSampleRun = 32;
constexpr int64_t kLargestUnsampled = 16384;
constexpr int64_t kSmallestTally = 1024;
constexpr int64_t kMostTallies = 8192;

/// An operand with its axes in packed order.
struct Layout {
  std::vector<int> order;
  Shape shape;
  Access access;
  size_t first_summed = 0;  ///< a scale is shared along this axis and all later ones
};

struct Packed {
  NodeId high = -1;
  NodeId low = -1;
  NodeId scale = -1;  ///< of the contraction's shape
  NodeId misfit = -1;
};

std::vector<int> axes_from(size_t first, size_t rank) {
  std::vector<int> axes(rank - first);
  std::iota(axes.begin(), axes.end(), static_cast<int>(first));
  return axes;
}

Layout layout_of(const Shape& shape, const Access& access, size_t rank, int innermost) {
  Layout layout{axes_from(0, shape.size()), {}, {{}, access.bounds}};
  const auto is_summed = [&](int axis) {
    const std::vector<int> variables = access.coordinates[axis].variables();
    return !variables.empty() && variables.back() >= static_cast<int>(rank);
  };
  std::stable_partition(layout.order.begin(), layout.order.end(),
                        [&](int axis) { return !access.coordinates[axis].uses(innermost); });
  layout.first_summed = std::find_if(layout.order.begin(), layout.order.end(), is_summed) - layout.order.begin();
  for (const int axis : layout.order) {
    layout.shape.push_back(shape[axis]);
    layout.access.coordinates.push_back(access.coordinates[axis]);
  }
  return layout;
}

/// The operand in packed order, with zeros where its last axis has grown.
NodeId laid_out(Builder& builder, NodeId operand, const Layout& layout) {
  const NodeId permuted = builder.permute(operand, layout.order);
  Access access{axes_of(layout.shape)};
  if (!layout.shape.empty()) access.bounds.push_back({access.coordinates.back(), builder[permuted].shape.back()});
  return builder.view(permuted, layout.shape, access);
}

/// Short runs from all over each image, for a scale that costs no pass over the operand.
NodeId sample_of(Builder& builder, NodeId operand, const Layout& layout) {
  const Shape source = builder[operand].shape;
  std::vector<int> shared(layout.order.begin() + static_cast<int>(layout.first_summed), layout.order.end());
  std::sort(shared.begin(), shared.end());
  Shape extents;
  for (const int axis : shared) extents.push_back(source[axis]);
  Shape shape(layout.shape.begin(), layout.shape.begin() + static_cast<int>(layout.first_summed));
  shape.insert(shape.end(), {kSampleRuns, kSampleRun});
  const Coordinates axes = axes_of(shape);
  const int64_t stride = (element_count(extents) - kSampleRun) / (kSampleRuns - 1);
  const Coordinates within = unflatten(axes[shape.size() - 2] * stride + axes.back(), extents);
  Coordinates at(source.size());
  for (size_t i = 0; i < layout.first_summed; ++i) at[layout.order[i]] = axes[i];
  for (size_t i = 0; i < shared.size(); ++i) at[shared[i]] = within[i];
  return builder.view(operand, shape, {at});
}

class Packer {
 public:
  Packer(Builder& builder, bool splits) : b_(builder), splits_(splits) {}

  Packed pack(NodeId operand, const Layout& layout, const Shape& result_shape) {
    const NodeId values = laid_out(b_, operand, layout);
    const size_t rank = layout.shape.size();
    const bool samples = is_windowed(layout.access, result_shape.size()) &&
                         element_count(std::span(layout.shape).subspan(layout.first_summed)) > kLargestUnsampled;
    Shape scale_shape = layout.shape;
    std::fill(scale_shape.begin() + static_cast<int>(layout.first_summed), scale_shape.end(), 1);
    // The largest value lands below 2^15. A sample's lands lower, to leave room for those that it missed.
    const NodeId scale = samples ? scale_of(sample_of(b_, operand, layout), layout.first_summed, splits_ ? 11 : 8)
                                 : scale_of(values, layout.first_summed, 14);
    const NodeId inverse =
        b_.bitcast(b_.map(Op::Sub, {integer(2 * kExponentBias << kSignificandBits), b_.bitcast(scale, DType::Int32)}),
                   DType::Float32);
    const NodeId scaled = b_.map(Op::Mul, {values, b_.reshape(inverse, scale_shape)});

    Packed packed{b_.cast(scaled, DType::Float16)};
    NodeId kept = b_.cast(packed.high, DType::Float32);
    if (splits_) {
      packed.low = b_.cast(b_.map(Op::Sub, {scaled, kept}), DType::Float16);
      kept = b_.map(Op::Add, {kept, b_.cast(packed.low, DType::Float32)});
    }
    size_t first_tallied = samples ? rank - 1 : layout.first_summed;
    while (first_tallied > layout.first_summed &&
           element_count(std::span(layout.shape).subspan(first_tallied)) < kSmallestTally) {
      --first_tallied;
    }
    packed.misfit = b_.reduce(Reducer::Sum, misfit_of(values, kept), axes_from(first_tallied, rank));
    if (element_count(b_[packed.misfit].shape) > kMostTallies) {
      packed.misfit = b_.reduce(Reducer::Max, packed.misfit, axes_from(0, rank));
    }

    Access row{Coordinates(rank)};
    for (size_t axis = 0; axis < layout.first_summed; ++axis) {
      row.coordinates[axis] = layout.access.coordinates[axis];
      row.bounds.push_back({row.coordinates[axis], layout.shape[axis]});
    }
    packed.scale = b_.view(b_.reshape(scale, scale_shape), result_shape, row);
    return packed;
  }

 private:
  NodeId number(double value) { return b_.fill(value, {}, DType::Float32); }
  NodeId integer(int64_t value) { return b_.fill(value, {}, DType::Int32); }

  /// The power of two which, divided out, puts each row's largest magnitude in [2^exponent, 2^(exponent + 1)).
  NodeId scale_of(NodeId values, size_t first_summed, int exponent) {
    const NodeId largest =
        b_.reduce(Reducer::Max, b_.map(Op::Abs, {values}), axes_from(first_summed, b_[values].shape.size()));
    const NodeId nonzero = b_.map(Op::Where, {b_.map(Op::Eq, {largest, number(0)}), number(1), largest});
    const NodeId biased = b_.map(Op::ShiftRight, {b_.bitcast(nonzero, DType::Int32), integer(kSignificandBits)});
    const NodeId clamped = b_.map(Op::Min, {b_.map(Op::Max, {biased, integer(kExponentBias - kWidestExponent)}),
                                            integer(kExponentBias + kWidestExponent)});
    const NodeId lowered = b_.map(Op::Sub, {clamped, integer(exponent)});
    return b_.bitcast(b_.map(Op::ShiftLeft, {lowered, integer(kSignificandBits)}), DType::Float32);
  }

  /// Weights whose sum is positive if a value is not finite, if more than one nonzero value in 16 has lost bits to
  /// underflow, or if more than one in 256 has vanished.
  NodeId misfit_of(NodeId values, NodeId kept) {
    const NodeId size = b_.map(Op::Abs, {kept});
    const auto below = [&](double limit, NodeId then, NodeId otherwise) {
      return b_.map(Op::Where, {b_.map(Op::Lt, {size, number(limit)}), then, otherwise});
    };
    const NodeId vanished = b_.map(Op::Where, {b_.map(Op::Eq, {values, number(0)}), number(0), number(255)});
    const double infinity = std::numeric_limits<double>::infinity();
    return below(std::ldexp(1, splits_ ? -4 : -14), below(std::ldexp(1, -24), vanished, number(15)),
                 below(infinity, number(-1), number(infinity)));
  }

  Builder& b_;
  bool splits_;
};

}  // namespace

NodeId packed_contraction(Builder& builder, const Node& contraction) {
  Contract how = *contraction.as<Contract>();
  const size_t rank = contraction.shape.size();
  size_t last = how.summed.size() - 1;
  while (last > 0 && how.summed[last] == 1) --last;
  const int innermost = static_cast<int>(rank + last);
  const NodeId lhs = contraction.operands[0];
  const NodeId rhs = contraction.operands[1];
  Layout left = layout_of(builder[lhs].shape, how.lhs, rank, innermost);
  Layout right = layout_of(builder[rhs].shape, how.rhs, rank, innermost);

  // Where the innermost summed axis is all of both last axes, zeros round it up to a whole vector load.
  const auto spans_last_axis = [&](const Layout& layout) {
    const Access& access = layout.access;
    const auto uses = [&](const Index& index) { return index.uses(innermost); };
    return !layout.shape.empty() && access.coordinates.back().as_variable() == innermost &&
           layout.shape.back() == how.summed[last] &&
           std::count_if(access.coordinates.begin(), access.coordinates.end(), uses) == 1 &&
           std::none_of(access.bounds.begin(), access.bounds.end(),
                        [&](const Bound& bound) { return uses(bound.value); });
  };
  if (spans_last_axis(left) && spans_last_axis(right)) {
    const int64_t vector = how.summed[last] <= 4 ? 4 : 8;
    how.summed[last] = ceil_div(how.summed[last], vector) * vector;
    for (Layout* layout : {&left, &right}) {
      layout->shape.back() = how.summed[last];
      layout->access.coordinates.back() = Index::variable(innermost, how.summed[last]);
    }
  }
  how.lhs = left.access;
  how.rhs = right.access;
  how.is_packed = true;
  const auto contract = [&](std::vector<NodeId> operands) {
    return builder.add({how, std::move(operands), contraction.shape, contraction.dtype});
  };

  const DType given = builder[lhs].dtype;
  if (given != DType::Float32 || how.precision == Precision::Float16 || how.precision == Precision::BFloat16) {
    const DType lowered = how.precision == Precision::Float16 ? DType::Float16 : DType::BFloat16;
    const DType dtype = given == DType::Float32 ? lowered : given;
    return contract(
        {builder.cast(laid_out(builder, lhs, left), dtype), builder.cast(laid_out(builder, rhs, right), dtype)});
  }
  const bool splits = how.precision == Precision::Float32;
  Packer packer(builder, splits);
  const Packed a = packer.pack(lhs, left, contraction.shape);
  const Packed b = packer.pack(rhs, right, contraction.shape);
  const NodeId product = splits ? contract({a.high, b.high, a.low, b.low}) : contract({a.high, b.high});
  const NodeId fast = builder.map(Op::Mul, {builder.map(Op::Mul, {product, a.scale}), b.scale});
  return builder.add(
      {Guarded{}, {fast, builder.add(contraction), a.misfit, b.misfit}, contraction.shape, contraction.dtype});
}

}  // namespace kw
