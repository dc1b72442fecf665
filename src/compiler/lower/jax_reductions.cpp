#include <algorithm>

#include "compiler/ir/arithmetic.h"
#include "compiler/lower/jax.h"

namespace kw {

namespace {

Value reduced(const Call& call, Reducer reducer) {
  const FixedShape axes = integers_at(call, "axes");
  const Value x = operand_at(call, 0).widened();
  const bool locates = gives_pair(reducer) && x.dtype() == DType::Bool;
  return (locates ? x.to(DType::Int32) : x).reduced(reducer, {axes.begin(), axes.end()});
}

Results lower_windows(const Call& call, Reducer reducer) {
  const Value x = operand_at(call, 0).widened();
  const Coordinates out = axes_of(call.shape());
  Shape shape = call.shape();
  Access access{out};
  for (size_t axis = 0; axis < out.size(); ++axis) {
    const auto setting = [&](const char* name) { return integers_at(call, name)[axis]; };
    const Index tap = Index::variable(static_cast<int>(shape.size()), setting("window_dimensions"));
    if (!tap.is_constant()) shape.push_back(setting("window_dimensions"));
    const Index at = out[axis] * setting("window_strides") + tap * setting("window_dilation") -
                     integers_at(call, "padding", {axis})[0];
    read_spaced(access, axis, at, x.shape()[axis], setting("base_dilation"));
  }
  const Scalar extreme = reducer == Reducer::Max ? lowest(x.dtype()) : highest(x.dtype());
  const Value windows = x.viewed(shape, access, reducer == Reducer::Sum ? Scalar(int64_t{0}) : extreme);
  return {windows.reduced(reducer, axis_range(x.rank(), windows.rank()))};
}

Results lower_cumsum(const Call& call) {
  const Value x = operand_at(call, 0).widened();
  const int axis = call.axis("axis", x.rank());
  const auto turned = [&](Value value) {
    return call.flag("reverse") ? value.sliced(axis, Index(x.extent(axis)) - 1, x.extent(axis), -1) : value;
  };
  const Value ordered = turned(x);
  return {turned(x.sibling(call.builder().add({Scan{Reducer::Sum, axis}, {ordered.id()}, x.shape(), x.dtype()})))};
}

/// The contraction of the call's two operands, in the dtype that holds both.
Results contracted(const Call& call, Contract how) {
  const Value lhs = operand_at(call, 0);
  const Value rhs = operand_at(call, 1);
  if (!is_float(lhs.dtype()) || !is_float(rhs.dtype())) return {};
  DType dtype = promote(lhs.dtype(), rhs.dtype());
  if (call.dtype() == DType::Float64) dtype = DType::Float64;
  how.precision = call.op().precision;
  const NodeId left = lhs.to(dtype).id();
  return {lhs.sibling(call.builder().contract(left, rhs.to(dtype).id(), call.shape(), std::move(how)))};
}

/// The result has the batch's axes, then the left operand's others, then the right's.
Results lower_dot(const Call& call) {
  const Coordinates out = axes_of(call.shape());
  Contract how;
  size_t next = integers_at(call, "dimension_numbers", {1, 0}).size();
  for (const size_t side : {0, 1}) {
    const Shape shape = operand_at(call, side).shape();
    const FixedShape summed = integers_at(call, "dimension_numbers", {0, side});
    const FixedShape batch = integers_at(call, "dimension_numbers", {1, side});
    how.summed.resize(summed.size());
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      const auto among_summed = static_cast<size_t>(std::find(summed.begin(), summed.end(), axis) - summed.begin());
      const auto among_batch = static_cast<size_t>(std::find(batch.begin(), batch.end(), axis) - batch.begin());
      Coordinates& at = (side == 0 ? how.lhs : how.rhs).coordinates;
      if (among_summed < summed.size()) {
        how.summed[among_summed] = shape[axis];
        at.push_back(Index::variable(static_cast<int>(out.size() + among_summed), shape[axis]));
      } else {
        at.push_back(out[among_batch < batch.size() ? among_batch : next++]);
      }
    }
  }
  return contracted(call, std::move(how));
}

/// Each of the three specs lists where the batch or output channel, the channel, and the spatial axes lie.
Results lower_convolution(const Call& call) {
  if (call.integer("batch_group_count") != 1) return {};
  const Shape image = operand_at(call, 0).shape();
  const Shape weight = operand_at(call, 1).shape();
  const FixedShape lhs = integers_at(call, "lhs_spec");
  const FixedShape rhs = integers_at(call, "rhs_spec");
  const FixedShape result = integers_at(call, "out_spec");
  const Coordinates out = axes_of(call.shape());
  Contract how{{}, {out}, {out}};
  const auto sum_over = [&](Extent extent) {
    how.summed.push_back(extent);
    return Index::variable(static_cast<int>(out.size() + how.summed.size()) - 1, extent);
  };
  for (size_t i = 2; i < out.size(); ++i) {
    const auto setting = [&](const char* name) { return integers_at(call, name)[i - 2]; };
    const Index tap = how.rhs.coordinates[rhs[i]] = sum_over(weight[rhs[i]]);
    const Index at = out[result[i]] * setting("window_strides") + tap * setting("rhs_dilation") -
                     integers_at(call, "padding", {i - 2})[0];
    read_spaced(how.lhs, lhs[i], at, image[lhs[i]], setting("lhs_dilation"));
  }
  const Index member = how.rhs.coordinates[rhs[1]] = sum_over(weight[rhs[1]]);
  const Index group = out[result[1]] / (weight[rhs[0]] / call.integer("feature_group_count"));
  how.lhs.coordinates[lhs[0]] = out[result[0]];
  how.lhs.coordinates[lhs[1]] = group * weight[rhs[1]] + member;
  how.rhs.coordinates[rhs[0]] = out[result[1]];
  return contracted(call, std::move(how));
}

}  // namespace

void add_jax_reductions(Primitives& table) {
  for (const Reducer reducer : {Reducer::Sum, Reducer::Max, Reducer::Min}) {
    const std::string name(name_of(reducer));
    table["reduce_" + name] = [reducer](const Call& call) { return Results{reduced(call, reducer)}; };
    table["reduce_window_" + name] = [reducer](const Call& call) { return lower_windows(call, reducer); };
  }
  for (const auto& entry : {std::pair{"reduce_or", Reducer::Max}, {"reduce_and", Reducer::Min}}) {
    table[entry.first] = [reducer = entry.second](const Call& call) {
      return call.dtype() == DType::Bool ? Results{reduced(call, reducer)} : Results{};
    };
  }
  table["argmax"] = [](const Call& call) { return Results{reduced(call, Reducer::ArgMax).part(1)}; };
  table["argmin"] = [](const Call& call) { return Results{reduced(call, Reducer::ArgMin).part(1)}; };
  table["cumsum"] = lower_cumsum;
  table["dot_general"] = lower_dot;
  table["conv_general_dilated"] = lower_convolution;
}

}  // namespace kw
