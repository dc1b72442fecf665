#include <limits>

#include "compiler/lower/families.h"

namespace kw {

namespace {

constexpr int64_t kFewValues = 4;

struct Statistics {
  Value mean;
  Value variance;
};

Statistics statistics_of(Value x, const std::vector<int>& axes) {
  const Value moments = x.reduced(Reducer::Moments, axes);
  return {moments.part(0), moments.part(1).share(x.count(axes))};
}

Value inverse_deviation(const Call& call, Value variance) { return map(Op::Rsqrt, variance + call.real("eps")); }

/// Scale and weight are multiplied before they are broadcast. The mean is subtracted first: folded into the bias, it
/// would cost the digits of data whose mean is large.
Value normalize_channels(const Call& call, Value x, Value mean, Value scale) {
  if (call.has("weight")) scale = scale * per_channel(call.operand("weight"), x.rank());
  const Value scaled = (x - mean) * scale;
  return call.has("bias") ? scaled + per_channel(call.operand("bias"), x.rank()) : scaled;
}

Value normalize_by_running_statistics(const Call& call, Value x) {
  return normalize_channels(call, x, per_channel(call.operand("running_mean"), x.rank()),
                            inverse_deviation(call, per_channel(call.operand("running_var"), x.rank())));
}

/// The result, the batch's mean and inverse deviation, and the new running statistics.
Results lower_batch_norm(const Call& call) {
  const Value x = call.operand("input");
  if (!call.flag("training")) return {normalize_by_running_statistics(call, x)};
  std::vector<int> axes = axis_range(1, x.rank());
  axes[0] = 0;
  const auto [mean, variance] = statistics_of(x, axes);
  const Value scale = inverse_deviation(call, variance);
  // A few values may lie so close together that the mean's rounding shows in their deviations. It is taken out again.
  const bool is_few = is_at_most(x.count(axes), kFewValues);
  Results results{is_few ? normalize_channels(call, x - mean, statistics_of(x - mean, axes).mean, scale)
                         : normalize_channels(call, x, mean, scale),
                  mean, scale};
  if (!call.has("running_mean")) return results;
  const double momentum = call.real("momentum");
  const auto blend = [&](std::string_view running, Value seen) {
    return per_channel(call.operand(running), x.rank()) * (1 - momentum) + seen * momentum;
  };
  results.push_back(blend("running_mean", mean));
  results.push_back(blend("running_var", x.reduced(Reducer::Moments, axes).part(1).share(x.count(axes), 1)));
  return results;
}

/// Capture decomposes the form that updates running statistics.
Results lower_instance_norm(const Call& call) {
  const Value x = call.operand("input");
  if (!call.flag("use_input_stats")) return {normalize_by_running_statistics(call, x)};
  const auto [mean, variance] = statistics_of(x, axis_range(2, x.rank()));
  return {normalize_channels(call, x, mean, inverse_deviation(call, variance))};
}

Results lower_group_norm(const Call& call) {
  const Value x = call.operand("input");
  const int64_t groups = call.integer(call.has("group") ? "group" : "num_groups");
  const Extent members = x.extent(1) / groups;
  Shape grouped = x.shape();
  grouped[1] = members;
  grouped.insert(grouped.begin() + 1, groups);
  const auto [mean, variance] = statistics_of(x.reshaped(grouped), axis_range(2, x.rank() + 1));
  const Value scale = inverse_deviation(call, variance);

  Shape channels(x.rank(), 1);
  channels[0] = x.extent(0);
  channels[1] = x.extent(1);
  Coordinates at = axes_of(channels);
  at[1] = at[1] / members;
  at.emplace_back(0);
  return {normalize_channels(call, x, mean.viewed(channels, {at}), scale.viewed(channels, {at})), mean, scale};
}

std::vector<int> normalized_axes(const Call& call, Value x) {
  return axis_range(x.rank() - static_cast<int>(call.extents("normalized_shape").size()), x.rank());
}

Value apply_affine(const Call& call, Value x) {
  if (call.has("weight")) x = x * call.operand("weight");
  return call.has("bias") ? x + call.operand("bias") : x;
}

Results lower_layer_norm(const Call& call) {
  const Value x = call.operand("input");
  const auto [mean, variance] = statistics_of(x, normalized_axes(call, x));
  const Value scale = inverse_deviation(call, variance);
  return {apply_affine(call, (x - mean) * scale), mean, scale};
}

Results lower_rms_norm(const Call& call) {
  const Value x = call.operand("input");
  const bool is_double = x.dtype() == DType::Float64;
  const double eps =
      call.real("eps", is_double ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon());
  return {apply_affine(call, x * map(Op::Rsqrt, (x * x).mean(normalized_axes(call, x)) + eps))};
}

}  // namespace

Value per_channel(Value values, int rank) {
  Shape shape(rank, 1);
  shape[1] = element_count(values.shape());
  return values.reshaped(shape);
}

void add_norms(Lowerings& table) {
  table.add(
      "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats",
      lower_batch_norm);
  table.add("instance_norm", lower_instance_norm);
  table.add("group_norm native_group_norm", lower_group_norm);
  table.add("layer_norm native_layer_norm", lower_layer_norm);
  table.add("rms_norm", lower_rms_norm);
}

}  // namespace kw
