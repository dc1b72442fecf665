#include <algorithm>
#include <numeric>

#include "compiler/lower/families.h"

namespace kw {

namespace {

/// One spatial axis of a convolution.
struct Axis {
  Extent input = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  Index output;  ///< the variable of the result's axis
};

/// Adds a summed axis to the contraction and returns its variable.
Index sum_over(Contract& how, int rank, Extent extent) {
  how.summed.push_back(extent);
  return Index::variable(rank + static_cast<int>(how.summed.size()) - 1, extent);
}

void read_input(Contract& how, const Axis& axis, const Index& at) {
  how.lhs.coordinates.push_back(at);
  how.lhs.bounds.push_back({at, axis.input});
}

/// Output h takes input (h + padding - tap * dilation) / stride from each tap for which that divides. Which taps those
/// are depends only on the phase h % stride, so the sum runs over the few input offsets that some phase needs, and all
/// phases of one h / stride read the same inputs.
void add_phases(Contract& how, int rank, const Axis& axis) {
  std::vector<int64_t> offsets;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t offset = ceil_div(axis.padding - tap * axis.dilation, axis.stride);
    offsets.push_back(offset);
  }
  int64_t spacing = 0;
  for (const int64_t offset : offsets) spacing = std::gcd(spacing, offsets.front() - offset);
  spacing = std::max<int64_t>(spacing, 1);
  const Index j = sum_over(how, rank, (offsets.front() - offsets.back()) / spacing + 1);
  const Index offset = Index(offsets.front()) - j * spacing;
  read_input(how, axis, axis.output / axis.stride + offset);

  const Index reach = axis.output % axis.stride + axis.padding - offset * axis.stride;
  how.rhs.coordinates.push_back(reach / axis.dilation);
  how.rhs.bounds.push_back({reach, (axis.kernel - 1) * axis.dilation + 1});
  how.rhs.bounds.push_back({reach % axis.dilation, 1});
}

void add_taps(Contract& how, int rank, const Axis& axis, bool transposed) {
  if (transposed && axis.stride > 1) return add_phases(how, rank, axis);
  const Index tap = sum_over(how, rank, axis.kernel);
  const Index shift = tap * axis.dilation - axis.padding;
  read_input(how, axis, transposed ? axis.output - shift : axis.output * axis.stride + shift);
  how.rhs.coordinates.push_back(tap);
}

Results lower_convolution(const Call& call, bool transposed) {
  const Value weight = call.tensor("weight");
  if (!is_float(call.dtype()) || weight.dtype() != call.tensor("input").dtype()) return {};
  const int rank = weight.rank();
  const auto batched = [&](Shape shape) {
    if (static_cast<int>(shape.size()) < rank) shape.insert(shape.begin(), 1);
    return shape;
  };
  const Value x = call.tensor("input").reshaped(batched(call.tensor("input").shape()));
  const Shape shape = batched(call.shape());
  const Coordinates out = axes_of(shape);
  const FixedShape stride = call.integers("stride", rank - 2);
  const FixedShape dilation = call.integers("dilation", rank - 2);
  const std::string named_padding = call.text("padding");

  Contract how{{}, {{out[0], 0}}, {{0, 0}}, call.op().precision};
  for (int i = 0; i < rank - 2; ++i) {
    Axis axis{x.extent(i + 2), fixed(weight.extent(i + 2)), stride[i], 0, dilation[i], out[i + 2]};
    if (named_padding.empty()) axis.padding = call.integers("padding", rank - 2)[i];
    if (named_padding == "same") axis.padding = (axis.kernel - 1) * axis.dilation / 2;
    add_taps(how, rank, axis, transposed);
  }
  const int64_t groups = call.integer("groups");
  const Extent inputs_per_group = x.extent(1) / groups;
  const Extent outputs_per_group = shape[1] / groups;
  const Index member = sum_over(how, rank, inputs_per_group);
  const Index channel = out[1] / outputs_per_group * inputs_per_group + member;
  how.lhs.coordinates[1] = channel;
  how.rhs.coordinates[0] = transposed ? channel : out[1];
  how.rhs.coordinates[1] = transposed ? out[1] % outputs_per_group : member;

  const Value sum = x.sibling(call.builder().contract(x.id(), weight.id(), shape, how));
  return {call.has("bias") ? sum + per_channel(call.operand("bias"), rank) : sum};
}

}  // namespace

void add_convolutions(Lowerings& table) {
  table.add("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding convolution",
            [](const Call& call) { return lower_convolution(call, call.flag("transposed")); });
  table.add("conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
            [](const Call& call) { return lower_convolution(call, true); });
}

}  // namespace kw
