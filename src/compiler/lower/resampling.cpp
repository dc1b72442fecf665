#include "compiler/lower/families.h"

namespace kw {

namespace {

/// One spatial axis of an interpolation.
struct Stretch {
  Extent from;
  Extent to;
  double step;  ///< in the input, for each step in the output
  Value position;
};

std::vector<Stretch> stretches_of(const Call& call, DType dtype) {
  const Value x = call.tensor("input");
  const Shape spatial(call.shape().begin() + 2, call.shape().end());
  std::vector<Stretch> stretches;
  for (int i = 0; i < x.rank() - 2; ++i) {
    const Extent from = x.extent(i + 2);
    const Extent shared = gcd(from, spatial[i]).run_time_part();
    double step = static_cast<double>(fixed(from / shared)) / static_cast<double>(fixed(spatial[i] / shared));
    if (call.flag("align_corners")) {
      step = spatial[i] != 1 ? static_cast<double>(fixed(from) - 1) / static_cast<double>(fixed(spatial[i]) - 1) : 0;
    } else if (call.has("scale_factors")) {
      const SourceValue& factor = call.list("scale_factors")[i];
      step = 1 / (factor.as<double>() != nullptr ? *factor.as<double>() : static_cast<double>(*factor.as<int64_t>()));
    }
    stretches.push_back({from, spatial[i], step, positions_along(call.builder(), spatial, i).to(dtype)});
  }
  return stretches;
}

/// An axis whose size stays although its factor is not one is copied by some of PyTorch's kernels and not by others.
bool is_ambiguous(const Stretch& axis) {
  return (axis.to == axis.from && axis.step != 1) || (axis.to == 2 * axis.from && axis.step != 0.5);
}

Value inside(Value position, const Stretch& axis) { return map(Op::Min, position, position.number(axis.from) - 1); }

Results lower_nearest(const Call& call, double offset) {
  const Value x = call.tensor("input");
  Coordinates at = axes_of(call.shape());
  std::vector<Value> positions;
  bool repeats = true;
  for (const Stretch& axis : stretches_of(call, DType::Float32)) {
    if (is_ambiguous(axis)) return {};
    const int64_t factor = is_multiple(axis.to, axis.from) ? fixed(axis.to / axis.from) : 0;
    repeats = repeats && factor > 0 && axis.step == 1 / static_cast<double>(factor);
    if (repeats) at[positions.size() + 2] = at[positions.size() + 2] / factor;
    positions.push_back(inside(((axis.position + offset) * axis.step).to(DType::Int64), axis));
  }
  return {repeats ? x.viewed(call.shape(), {at}) : take(x, 2, positions)};
}

/// Interpolates along the axes after those for which `corner` has chosen a neighbour.
Value interpolate(Value x, const std::vector<Stretch>& axes, bool aligned, std::vector<Value> corner) {
  if (corner.size() == axes.size()) return take(x, 2, corner).widened();
  const Stretch& axis = axes[corner.size()];
  const Value exact = aligned ? axis.position * axis.step : map(Op::Max, (axis.position + 0.5) * axis.step - 0.5, 0);
  const Value low = inside(exact.to(DType::Int64), axis);
  const Value weight = exact - low.to(exact.dtype());
  corner.push_back(low);
  const Value before = interpolate(x, axes, aligned, corner);
  corner.back() = inside(low + 1, axis);
  return before * (1 - weight) + interpolate(x, axes, aligned, corner) * weight;
}

Results lower_linear(const Call& call) {
  if (!is_float(call.dtype())) return {};
  const std::vector<Stretch> axes = stretches_of(call, compute_type(call.dtype()));
  for (const Stretch& axis : axes) {
    if (axis.to == axis.from && axis.to != 1 && axis.step != 1) return {};
  }
  return {interpolate(call.tensor("input"), axes, call.flag("align_corners"), {})};
}

}  // namespace

void add_resampling(Lowerings& table) {
  table.add("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec",
            [](const Call& call) { return lower_nearest(call, 0); });
  table.add("_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec",
            [](const Call& call) { return lower_nearest(call, 0.5); });
  table.add("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", lower_linear);
}

}  // namespace kw
