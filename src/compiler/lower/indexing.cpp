#include <algorithm>

#include "compiler/lower/families.h"

namespace kw {

namespace {

/// Each element of a scatter's result tests every update of its row.
constexpr int64_t kMostScattered = 32;

Results lower_gather(const Call& call) {
  const Value x = call.tensor();
  if (x.rank() == 0 || call.tensor("index").rank() != x.rank()) return {};
  const int axis = call.axis("dim", x.rank());
  return {gather(x, axis, within(call.tensor("index"), x.extent(axis)))};
}

Results lower_index_select(const Call& call) {
  const Value x = call.tensor();
  if (x.rank() == 0) return {};
  const int axis = call.axis("dim", x.rank());
  return {take(x, axis, {within(call.tensor("index"), x.extent(axis))})};
}

Results lower_one_hot(const Call& call) {
  const Value labels = call.tensor();
  if (call.extent("num_classes").factor() < 0) return {};
  const Value chosen = unsqueezed(within(labels, call.shape().back()), labels.rank());
  return {equal(chosen, positions_along(call.builder(), call.shape(), labels.rank()))};
}

/// x[:, i, j]. Indexed axes that are not adjacent move to the front.
Results lower_index(const Call& call, bool is_checked) {
  Value x = call.tensor();
  std::vector<int> indexed;
  std::vector<Value> positions;
  int axis = 0;
  for (const SourceValue& item : call.list("indices")) {
    if (item.as<TensorId>() != nullptr) {
      const Value at = call.tensor(item);
      if (at.dtype() == DType::Bool || at.dtype() == DType::UInt8) return {};
      indexed.push_back(axis);
      const Value wide = at.to(DType::Int64);
      const Value from_start = where(less(wide, 0), wide + x.extent(axis), wide);
      positions.push_back(is_checked ? within(from_start, x.extent(axis)) : from_start);
    }
    ++axis;
  }
  if (indexed == axis_range(indexed.front(), indexed.back() + 1)) return {take(x, indexed.front(), positions)};
  std::vector<int> order = indexed;
  for (axis = 0; axis < x.rank(); ++axis) {
    if (std::find(indexed.begin(), indexed.end(), axis) == indexed.end()) order.push_back(axis);
  }
  return {take(x.permuted(order), 0, positions)};
}

/// Each element looks for the updates that name it. Of several, the last wins, as on the CPU.
Results lower_scatter(const Call& call, bool adds) {
  const Value x = call.tensor();
  const Value index = call.tensor("index");
  if (x.rank() == 0 || index.rank() != x.rank() || (adds && x.dtype() == DType::Bool)) return {};
  const int axis = call.axis("dim", x.rank());
  Shape shape = x.shape();
  shape[axis] = index.extent(axis);
  if (index.shape() != shape || !is_at_most(shape[axis], kMostScattered)) return {};
  const Value named = unsqueezed(within(index, x.extent(axis)), axis);
  const Value hits = equal(named, positions_along(call.builder(), unsqueezed(x, axis + 1).shape(), axis));
  if (!call.has("src")) {
    return {where(hits.reduced(Reducer::Max, {axis + 1}).reshaped(x.shape()), call.scalar("value"), x)};
  }
  const Value updates = call.tensor("src").viewed(shape, {axes_of(shape)});
  if (adds)
    return {x.widened() + where(hits, unsqueezed(updates.widened(), axis), 0).sum({axis + 1}).reshaped(x.shape())};
  const Value order = positions_along(call.builder(), named.shape(), axis + 1).to(DType::Int32);
  const Value last = where(hits, order, -1).reduced(Reducer::Max, {axis + 1}).reshaped(x.shape());
  return {where(less(last, 0), x, gather(updates, axis, map(Op::Max, last, 0)))};
}

}  // namespace

Value within(Value positions, Extent extent) { return map(Op::Within, positions.to(DType::Int64), extent); }

Value gather(Value source, int axis, Value positions) {
  return source.sibling(
      source.builder().add({Gather{axis}, {source.id(), positions.id()}, positions.shape(), source.dtype()}));
}

Value take(Value source, int axis, const std::vector<Value>& positions) {
  const Shape shape = source.shape();
  const auto first = shape.begin() + axis;
  const auto end = first + static_cast<int>(positions.size());
  const auto with_middle = [&](const Shape& middle) {
    Shape whole(shape.begin(), first);
    whole.insert(whole.end(), middle.begin(), middle.end());
    whole.insert(whole.end(), end, shape.end());
    return whole;
  };
  Value flat = positions[0].to(DType::Int64);
  for (size_t i = 1; i < positions.size(); ++i) flat = flat * shape[axis + i] + positions[i].to(DType::Int64);
  const Shape taken = flat.shape();
  const Shape gathered = with_middle({element_count(taken)});
  const Value at = flat.viewed(gathered, {unflatten(axes_of(gathered)[axis], taken)});
  return gather(source.reshaped(with_middle({element_count(Shape(first, end))})), axis, at)
      .reshaped(with_middle(taken));
}

void add_indexing(Lowerings& table) {
  table.add("gather", lower_gather);
  table.add("scatter.src scatter.value", [](const Call& call) { return lower_scatter(call, false); });
  table.add("scatter_add", [](const Call& call) { return lower_scatter(call, true); });
  table.add("index.Tensor", [](const Call& call) { return lower_index(call, true); });
  table.add("_unsafe_index.Tensor", [](const Call& call) { return lower_index(call, false); });
  table.add("embedding", [](const Call& call) {
    const Value weight = call.tensor("weight");
    return Results{take(weight, 0, {within(call.tensor("indices"), weight.extent(0))})};
  });
  table.add("index_select", lower_index_select);
  table.add("one_hot", lower_one_hot);
}

}  // namespace kw
