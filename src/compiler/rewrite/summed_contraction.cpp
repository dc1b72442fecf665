#include "compiler/rewrite/summed_contraction.h"

#include <algorithm>
#include <array>
#include <set>

namespace kw {

namespace {

// Costs are in multiply-adds on tensor cores.
constexpr double kMemoryCost = 64;     // of an element read or written
constexpr double kEpilogueCost = 16;   // of an element of a contraction's result
constexpr double kWideningCost = 1.5;  // of work on float32 operands, against bfloat16 ones
/// Positions at the ends of an axis that are added one by one.
constexpr int64_t kMostEdges = 8;
/// Sums this short are written out, so that those along several axes share a kernel.
constexpr int64_t kMostUnrolled = 4;
constexpr double kMostFloat64Products = 1 << 22;

struct Factor {
  Value tensor;
  Access access;
};

double size_of(const Shape& shape) {
  double size = 1;
  for (const Extent extent : shape) size *= static_cast<double>(typical(extent));
  return size;
}

/// The divisor d of a `variable / d` or `variable % d` in the expression, else 1.
int64_t period_of(const Index& value, int variable) {
  for (const Index::Term& term : value.terms()) {
    if (!term.dividend) continue;
    const int64_t period =
        term.dividend->as_variable() == variable ? fixed(term.size) : period_of(*term.dividend, variable);
    if (period > 1) return period;
  }
  return 1;
}

bool is_linear_in(const Index& value, int variable, Extent extent) {
  return !(value - Index::variable(variable, extent) * value.factor_of(variable)).uses(variable);
}

/// The only axis whose coordinate uses the variable, else -1.
int axis_using(const Access& access, int variable) {
  const auto uses = [&](const Index& at) { return at.uses(variable); };
  const Coordinates& at = access.coordinates;
  if (std::count_if(at.begin(), at.end(), uses) != 1) return -1;
  return static_cast<int>(std::find_if(at.begin(), at.end(), uses) - at.begin());
}

/// Sums a factor over a variable that moves along one of its axes. In the result, that axis has become one axis for
/// each other variable that the sum depends on, such as a convolution's tap, and one of extent one.
class AxisSum {
 public:
  AxisSum(const Factor& factor, const Shape& space, int variable, int axis)
      : factor_(factor), space_(space), variable_(variable), axis_(axis), at_(factor.access.coordinates[axis]) {
    std::set<int> others;
    for (const Bound& bound : factor.access.bounds) (bound.value.uses(variable) ? inside_ : outside_).push_back(bound);
    inside_.push_back({at_, factor.tensor.extent(axis)});
    for (const Bound& bound : inside_) {
      for (const int other : bound.value.variables()) others.insert(other);
    }
    others.erase(variable);
    others_.assign(others.begin(), others.end());
  }

  Factor run(double& cost) const {
    if (const auto shared = sum_shared_middle(cost)) return *shared;
    const Extent count = space_[variable_];
    const int summed_axis = axis_ + static_cast<int>(others_.size());
    Value sums = terms_of(others_, 1, 0);
    if (is_run_time(count) || fixed(count) > kMostUnrolled) {
      sums = terms_of(others_, count, Index::variable(summed_axis, count)).sum({summed_axis});
    } else {
      for (int64_t value = 1; value < fixed(count); ++value) sums = sums + terms_of(others_, 1, value);
    }
    cost += kMemoryCost * size_of(sums.shape()) * static_cast<double>(typical(count) + 1);
    return read(sums, others_);
  }

 private:
  /// The taps of a convolution sum nearly the same stretch. What they all share is read once, and the ends are added.
  std::optional<Factor> sum_shared_middle(double& cost) const {
    if (others_.empty() || at_.factor_of(variable_) != 1 || !at_.is_fixed() ||
        is_run_time(factor_.tensor.extent(axis_)))
      return std::nullopt;
    const int64_t count = fixed(space_[variable_]);
    if (!is_linear_in(at_, variable_, count)) return std::nullopt;
    const Index start = at_ - Index::variable(variable_, count);
    const Range starts = start.range();
    const int64_t extent = fixed(factor_.tensor.extent(axis_));
    const int64_t first = std::max<int64_t>(starts.low, 0);
    const int64_t last = std::min(starts.high + count, extent);
    const int64_t low = std::max<int64_t>(starts.high, 0);
    int64_t high = std::min(starts.low + count, extent);
    const auto edges = [&] { return last - first - (high - low); };
    const auto is_worthwhile = [&] { return edges() <= kMostEdges && high - low > edges(); };
    while (is_worthwhile() && !all_read(low, high, start)) --high;
    if (!is_worthwhile()) return std::nullopt;

    Value sums = factor_.tensor.sliced(axis_, low, high - low).sum({axis_});
    cost += kMemoryCost * size_of(sums.shape()) * static_cast<double>(last - first + 1);
    if (edges() == 0) return read(sums, {});
    sums = sums.reshaped(shape_with(Shape(others_.size() + 1, 1)));
    const Index own_start = start.substitute(point_for(others_, 0));
    for (int64_t position = first; position < last; ++position) {
      if (position < low || position >= high) sums = sums + terms_of(others_, 1, Index(position) - own_start);
    }
    cost += kMemoryCost * size_of(sums.shape());
    return read(sums, others_);
  }

  /// Whether every sum takes in all of the positions from `low` to before `high`.
  bool all_read(int64_t low, int64_t high, const Index& start) const {
    Coordinates point = axes_of(space_);
    point[variable_] = Index::variable(variable_, high - low) + low - start;
    return Access{{}, inside_}.at(point).bounds.empty();
  }

  /// The factor's shape with `middle` in place of the summed axis.
  Shape shape_with(const Shape& middle) const {
    Shape shape = factor_.tensor.shape();
    shape.insert(shape.erase(shape.begin() + axis_), middle.begin(), middle.end());
    return shape;
  }

  /// The contraction's variables in terms of the axes of a view from `terms_of`.
  Coordinates point_for(const std::vector<int>& others, const Index& value) const {
    Coordinates point(space_.size());
    int axis = axis_;
    for (const int other : others) point[other] = Index::variable(axis++, space_[other]);
    point[variable_] = value;
    return point;
  }

  /// The terms for `count` values of the variable, with an axis for each of `others` and then one for those values.
  Value terms_of(const std::vector<int>& others, Extent count, const Index& value) const {
    Shape middle;
    for (const int other : others) middle.push_back(space_[other]);
    middle.push_back(count);
    const Shape shape = shape_with(middle);
    Access access = Access{{at_}, inside_}.at(point_for(others, value));
    access.bounds.push_back({value, space_[variable_]});
    Coordinates at = axes_of(shape);
    at.erase(at.begin() + axis_, at.begin() + axis_ + static_cast<int>(others.size()));
    at[axis_] = access.coordinates[0];
    return factor_.tensor.viewed(shape, {at, access.bounds});
  }

  Factor read(Value sums, const std::vector<int>& others) const {
    Coordinates at = factor_.access.coordinates;
    at[axis_] = 0;
    int axis = axis_;
    for (const int other : others) at.insert(at.begin() + axis++, Index::variable(other, space_[other]));
    return {sums, {at, outside_}};
  }

  const Factor& factor_;
  const Shape& space_;
  int variable_;
  int axis_;
  Index at_;
  std::vector<Bound> inside_;
  std::vector<Bound> outside_;
  std::vector<int> others_;
};

/// A contraction that is being rearranged. Its variables are the result's axes, then the summed ones.
class Product {
 public:
  explicit Product(Value contraction)
      : node_(contraction.node()),
        rank_(contraction.rank()),
        space_(node_.shape),
        factors_{{{contraction.sibling(node_.operands[0]).widened(), how().lhs},
                  {contraction.sibling(node_.operands[1]).widened(), how().rhs}}} {
    // TF32 holds a bfloat16 as it is, and rounds a sum of them eight times as finely.
    if (contraction.builder()[node_.operands[0]].dtype == DType::BFloat16)
      std::get<Contract>(node_.operation).precision = Precision::Tf32;
    space_.insert(space_.end(), how().summed.begin(), how().summed.end());
  }

  double cost() const { return memory_cost() + size_of(space_) + kEpilogueCost * size_of(shape()); }

  /// Makes the positions within a tile summed variables. An axis with phases or groups gets two: one for each side.
  /// Returns those that run along windows which follow one another.
  std::vector<int> sum_tiles(const ReducedTiles& tiling) {
    Shape space = tiling.counts;
    Coordinates point = axes_of(space);
    std::vector<Bound> overhangs;
    std::vector<int> windows;
    const auto add_variable = [&](Extent extent) {
      space.push_back(extent);
      return Index::variable(static_cast<int>(space.size()) - 1, extent);
    };
    for (int axis = 0; axis < rank_; ++axis) {
      const Extent length = tiling.lengths[axis];
      const int64_t period =
          length != 1 ? std::min(period_along(axis), is_run_time(length) ? kNoLimit : fixed(length)) : 1;
      if (tiling.counts[axis] != 1) windows.push_back(static_cast<int>(space.size()));
      Index offset = add_variable(tiles_in(length, period)) * period;
      offset = offset + add_variable(period);
      overhangs.push_back({offset, length});
      point[axis] = point[axis] * length + offset;
    }
    for (const Extent extent : how().summed) point.push_back(add_variable(extent));
    // Past the end of a tile, neither factor's coordinates need be inside it.
    for (Factor& factor : factors_) {
      factor.access = factor.access.at(point);
      if (std::all_of(overhangs.begin(), overhangs.end(), [](const Bound& b) { return b.always_holds(); })) continue;
      for (int axis = 0; axis < factor.tensor.rank(); ++axis) {
        factor.access.bounds.push_back({factor.access.coordinates[axis], factor.tensor.extent(axis)});
      }
    }
    Access& lhs = factors_[0].access;
    lhs.bounds.insert(lhs.bounds.end(), overhangs.begin(), overhangs.end());
    space_ = space;
    substitute_all(axes_of(space_));
    return windows;
  }

  /// A window and a tap that only move the left factor by their sum become one wider tap. The right factor is left
  /// alone with the old tap, so summing over that folds the window into the weights.
  void widen_tap(int window) {
    const int axis = axis_using(factors_[0].access, window);
    if (axis < 0 || factors_[1].access.uses(window)) return;
    const Index at = factors_[0].access.coordinates[axis];
    if (!at.is_fixed()) return;
    const int tap = at.variables().back();
    const int64_t length = fixed(space_[window]);
    const int64_t step = fixed(at.factor_of(tap));
    const bool is_linear = is_linear_in(at, window, length) && is_linear_in(at, tap, space_[tap]);
    if (tap == window || at.factor_of(window) != 1 || std::abs(step) > length || !is_linear) return;
    const Index shift = Index::variable(tap, space_[tap]) * step;
    space_[window] = length + shift.range().high - shift.range().low;
    Coordinates point = axes_of(space_);
    point[window] = point[window] + shift.range().low - shift;
    Access widened = factors_[0].access.at(point);
    if (widened.uses(tap)) {
      space_[window] = length;
      return;
    }
    factors_[0].access = std::move(widened);
    factors_[1].access.bounds.push_back({point[window], length});
  }

  /// Sums each variable that only one factor uses in that factor. One sum can free the next.
  void sum_factors(bool widens = false) {
    for (bool changed = true; changed;) {
      changed = false;
      for (int variable = rank_; variable < static_cast<int>(space_.size()); ++variable) {
        const bool on_left = factors_[0].access.uses(variable);
        const bool on_right = factors_[1].access.uses(variable);
        if (space_[variable] == 1 || (on_left && on_right)) continue;
        Factor& factor = factors_[on_left ? 0 : 1];
        if (on_left || on_right) {
          const int axis = axis_using(factor.access, variable);
          if (axis < 0) continue;
          factor = AxisSum(factor, space_, variable, axis).run(spent_);
          if (widens) factor.tensor = factor.tensor.to(DType::Float64);
          sums_of_left_ += on_left ? 1 : 0;
        } else {
          repeats_ *= space_[variable];
        }
        space_[variable] = 1;
        changed = true;
      }
    }
  }

  bool has_few_products() const { return sums_of_left_ > 0 && size_of(space_) <= kMostFloat64Products; }

  Value build() {
    Contract rebuilt = how();
    rebuilt.summed.clear();
    Coordinates point = axes_of(space_);
    for (size_t variable = rank_; variable < space_.size(); ++variable) {
      if (space_[variable] == 1) continue;
      point[variable] = Index::variable(rank_ + static_cast<int>(rebuilt.summed.size()), space_[variable]);
      rebuilt.summed.push_back(space_[variable]);
    }
    // Fewer products average out less of their rounding. Where memory takes the time anyway, they are made exact.
    if (3 * size_of(space_) < memory_cost()) rebuilt.precision = Precision::Float32;
    substitute_all(point);
    rebuilt.lhs = factors_[0].access;
    rebuilt.rhs = factors_[1].access;
    const Value lhs = factors_[0].tensor;
    const Value rhs = factors_[1].tensor.to(lhs.dtype());
    return (lhs.sibling(lhs.builder().contract(lhs.id(), rhs.id(), shape(), rebuilt)) * repeats_).to(node_.dtype);
  }

 private:
  const Contract& how() const { return std::get<Contract>(node_.operation); }
  Shape shape() const { return {space_.begin(), space_.begin() + rank_}; }

  double memory_cost() const {
    return spent_ + kMemoryCost * (size_of(factors_[0].tensor.shape()) + size_of(factors_[1].tensor.shape()));
  }

  int64_t period_along(int axis) const {
    int64_t period = 1;
    for (const Factor& factor : factors_) {
      for (const Index& at : factor.access.coordinates) period = std::max(period, period_of(at, axis));
    }
    return period;
  }

  void substitute_all(const Coordinates& point) {
    for (Factor& factor : factors_) factor.access = factor.access.at(point);
  }

  Node node_;
  int rank_;
  Shape space_;
  std::array<Factor, 2> factors_;
  Extent repeats_ = 1;
  int sums_of_left_ = 0;
  double spent_ = 0;
};

}  // namespace

std::optional<Value> sum_inside(Value contraction, const ReducedTiles& tiling, bool has_float64, double worthwhile) {
  Builder& builder = contraction.builder();
  const Node& node = contraction.node();
  if (!node.is<Contract>()) return std::nullopt;
  const DType given = builder[node.operands[0]].dtype;
  const bool is_full_float32 = given == DType::Float32 && node.as<Contract>()->precision == Precision::Float32;
  if (given != node.dtype) {
    if (given != DType::BFloat16) return std::nullopt;
    worthwhile /= kWideningCost;
  }
  // The holes of a dilated transposed convolution would become zeros among the summed weights.
  const std::vector<Bound>& taps = node.as<Contract>()->rhs.bounds;
  if (std::any_of(taps.begin(), taps.end(), [](const Bound& it) { return it.limit == 1; })) return std::nullopt;
  builder.set_source(node.source);
  Product summed(contraction);
  const double before = summed.cost();
  const std::vector<int> windows = summed.sum_tiles(tiling);
  Product folded = summed;
  Product wide = summed;
  for (const int window : windows) folded.widen_tap(window);
  summed.sum_factors();
  folded.sum_factors();
  Product& best = folded.cost() < summed.cost() ? folded : summed;
  if (best.cost() >= worthwhile * before) return std::nullopt;
  if (&best != &summed || !summed.has_few_products()) return best.build();
  if (!has_float64) return is_full_float32 ? std::nullopt : std::optional(best.build());
  wide.sum_factors(true);
  return wide.build();
}

}  // namespace kw
