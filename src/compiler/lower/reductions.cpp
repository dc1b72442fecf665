#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/lower/families.h"

namespace kw {

namespace {

/// The operand in the dtype that the caller asked for, then widened.
Value accumulated(const Call& call) { return call.tensor().to(call.dtype()).widened(); }

std::vector<int> axes_of(const Call& call) { return call.reduced_axes(call.tensor().rank()); }

Results lower_fold(const Call& call, Reducer reducer) {
  if (call.dtype() == DType::Bool && reducer <= Reducer::Product) return {};
  return {accumulated(call).reduced(reducer, axes_of(call))};
}

Results lower_test(const Call& call, Reducer reducer) {
  if (call.has("dim") && call.integers("dim").empty()) return {call.tensor().to(DType::Bool)};
  return {call.tensor().to(DType::Bool).reduced(reducer, axes_of(call))};
}

Value locate(const Call& call, Reducer reducer) {
  const Value x = call.tensor();
  return x.to(x.dtype() == DType::Bool ? DType::Int32 : compute_type(x.dtype())).reduced(reducer, axes_of(call));
}

Results lower_extreme(const Call& call, Reducer plain, Reducer locating) {
  if (!call.wants(1)) return lower_fold(call, plain);
  const Value pair = locate(call, locating);
  return {pair.part(0), pair.part(1)};
}

/// The variance or its root, then the mean.
Results lower_spread(const Call& call, bool root) {
  const Value x = call.operand();
  const Value moments = x.reduced(Reducer::Moments, axes_of(call));
  const double correction = call.has("unbiased") ? call.real("unbiased") : call.real("correction", 1);
  const Value variance = moments.part(1).share(x.count(axes_of(call)), correction);
  return {root ? map(Op::Sqrt, variance) : variance, moments.part(0)};
}

Value scanned(Value x, Reducer reducer, int axis) {
  return x.sibling(x.builder().add({Scan{reducer, axis}, {x.id()}, x.shape(), x.dtype()}));
}

/// One program walks a whole row, so a few long ones are cut into blocks, which start from the sums of those before.
Value running_sum(Value x, int axis) {
  constexpr int64_t kBlock = 1024;
  constexpr int64_t kFewestBlocks = 32;
  constexpr int64_t kMostRows = 256;
  const Extent length = x.extent(axis);
  if (is_run_time(length) || fixed(length) < kFewestBlocks * kBlock ||
      typical(element_count(x.shape())) > kMostRows * fixed(length))
    return scanned(x, Reducer::Sum, axis);
  const int64_t count = ceil_div(fixed(length), kBlock);
  const Value padded = x.sliced(axis, 0, count * kBlock);
  Shape shape = x.shape();
  shape[axis] = kBlock;
  shape.insert(shape.begin() + axis, count);
  const Value blocks = padded.reshaped(shape);
  const Value starts = running_sum(blocks.sum({axis + 1}).sliced(axis, -1, count), axis);
  return (scanned(blocks, Reducer::Sum, axis + 1) + starts).reshaped(padded.shape()).sliced(axis, 0, length);
}

Results lower_scan(const Call& call, Reducer reducer) {
  const Value x = accumulated(call);
  if (x.dtype() == DType::Bool) return {};
  if (x.rank() == 0) return {x};
  const int axis = call.axis("dim", x.rank());
  return {reducer == Reducer::Sum ? running_sum(x, axis) : scanned(x, reducer, axis)};
}

Results lower_softmax(const Call& call, Value (*of)(Value, int)) {
  const Value x = accumulated(call);
  return {x.rank() == 0 ? of(x.reshaped({1}), 0) : of(x, call.axis("dim", x.rank()))};
}

/// The sum of a Softmax pair. An infinite element makes it NaN, and with it the whole row, as in eager.
Value normalizer(Value pair) {
  const Value sum = pair.part(1);
  return sum * 0 + sum;
}

}  // namespace

Value vector_norm(Value x, double order, const std::vector<int>& axes) {
  if (order == 2) return map(Op::Sqrt, (x * x).sum(axes));
  if (order == 0) return unequal(x, 0).to(x.dtype()).sum(axes);
  const Value size = map(Op::Abs, x);
  if (std::isinf(order)) return size.reduced(order > 0 ? Reducer::Max : Reducer::Min, axes);
  return power(power(size, order).sum(axes), 1 / order);
}

Value softmax(Value x, int axis) {
  const Value pair = x.reduced(Reducer::Softmax, {axis});
  return map(Op::Exp, x - pair.part(0)) * (1 / normalizer(pair));
}

Value log_softmax(Value x, int axis) {
  const Value pair = x.reduced(Reducer::Softmax, {axis});
  return x - pair.part(0) - map(Op::Log, normalizer(pair));
}

void add_reductions(Lowerings& table) {
  const auto add = [&](std::string_view names, auto lowering, auto... settings) {
    table.add(names, [=](const Call& call) { return lowering(call, settings...); });
  };
  add("sum sum.dim_IntList", lower_fold, Reducer::Sum);
  add("prod prod.dim_int", lower_fold, Reducer::Product);
  add("max amax", lower_fold, Reducer::Max);
  add("min amin", lower_fold, Reducer::Min);
  add("any any.dim any.dims", lower_test, Reducer::Max);
  add("all all.dim all.dims", lower_test, Reducer::Min);
  add("max.dim", lower_extreme, Reducer::Max, Reducer::ArgMax);
  add("min.dim", lower_extreme, Reducer::Min, Reducer::ArgMin);
  add("var var.dim var.correction var_mean var_mean.dim var_mean.correction", lower_spread, false);
  add("std std.dim std.correction std_mean std_mean.dim std_mean.correction", lower_spread, true);
  add("cumsum", lower_scan, Reducer::Sum);
  add("cumprod", lower_scan, Reducer::Product);
  add("softmax.int _softmax", lower_softmax, softmax);
  add("log_softmax.int _log_softmax", lower_softmax, log_softmax);
  table.add("argmax", [](const Call& call) { return Results{locate(call, Reducer::ArgMax).part(1)}; });
  table.add("argmin", [](const Call& call) { return Results{locate(call, Reducer::ArgMin).part(1)}; });
  table.add("mean mean.dim", [](const Call& call) { return Results{accumulated(call).mean(axes_of(call))}; });
  table.add("logsumexp", [](const Call& call) {
    const Value pair = call.operand().reduced(Reducer::Softmax, axes_of(call));
    return Results{pair.part(0) + map(Op::Log, pair.part(1))};
  });
  table.add("linalg_vector_norm",
            [](const Call& call) { return Results{vector_norm(call.operand(), call.real("ord"), axes_of(call))}; });
  table.add("dist", [](const Call& call) {
    const Value apart = call.operand() - call.operand("other");
    return Results{vector_norm(apart, call.real("p"), axis_range(0, apart.rank()))};
  });
  table.add("norm.Scalar norm.ScalarOpt_dim",
            [](const Call& call) { return Results{vector_norm(call.operand(), call.real("p", 2), axes_of(call))}; });
}

}  // namespace kw
