#include "compiler/lower/families.h"

namespace kw {

namespace {

Value filled(const Call& call, Scalar value) {
  return {call.builder(), call.builder().fill(value, call.shape(), call.dtype())};
}

Results lower_arange(const Call& call) {
  const Value position = positions_along(call.builder(), call.shape(), 0);
  const bool is_whole = call.argument("start").as<double>() == nullptr && call.argument("step").as<double>() == nullptr;
  if (!is_whole) {
    // For integers PyTorch drops the fractions first, and its releases differ in how.
    if (!is_float(call.dtype())) return {};
    return {position.to(DType::Float64) * call.real("step", 1) + call.real("start")};
  }
  const Extent step = call.extent("step", 1);
  const Extent start = call.extent("start");
  // With run-time sizes an index has 32 bits, which only its own extent is known to fit.
  if (is_run_time(call.shape()[0] * step * start.run_time_part()) && (step != 1 || start != 0))
    return {position * step + start};
  const Index value = axes_of(call.shape())[0] * step + start;
  return {position.sibling(call.builder().iota(value, call.shape()))};
}

/// Each half counts from its own end, so that both ends are exact.
Results lower_linspace(const Call& call) {
  const int64_t steps = fixed(call.shape()[0]);
  if (!is_float(call.dtype())) return {};
  if (steps == 1) return {filled(call, call.scalar("start"))};
  const double step = (call.real("end") - call.real("start")) / static_cast<double>(steps - 1);
  const Value i = positions_along(call.builder(), call.shape(), 0).to(compute_type(call.dtype()));
  return {where(less(i, steps / 2), i * step + call.real("start"), call.real("end") - (steps - 1 - i) * step)};
}

}  // namespace

Value positions_along(Builder& builder, const Shape& shape, int axis) {
  Shape thin(shape.size(), 1);
  thin[axis] = shape[axis];
  return {builder, builder.iota(Index::variable(axis, shape[axis]), thin)};
}

void add_factories(Lowerings& table) {
  table.add("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided empty_permuted",
            [](const Call& call) { return Results{filled(call, int64_t{0})}; });
  table.add("ones ones_like new_ones", [](const Call& call) { return Results{filled(call, int64_t{1})}; });
  table.add("full full_like new_full",
            [](const Call& call) { return Results{call.operand("fill_value", call.dtype())}; });
  table.add("scalar_tensor", [](const Call& call) { return Results{call.operand("s", call.dtype())}; });
  table.add("fill.Scalar fill.Tensor", [](const Call& call) { return Results{call.operand("value", call.dtype())}; });
  table.add("arange arange.start arange.start_step", lower_arange);
  table.add("linspace", lower_linspace);
  table.add("eye eye.m", [](const Call& call) {
    const Coordinates at = axes_of(call.shape());
    return Results{equal(Value(call.builder(), call.builder().iota(at[0] - at[1], call.shape())), 0)};
  });
}

}  // namespace kw
