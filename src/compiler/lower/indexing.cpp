#include <algorithm>

#include "compiler/lower/families.h"

namespace kw {

namespace {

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
      const Value position = from_start(at, x.extent(axis));
      positions.push_back(is_checked ? within(position, x.extent(axis)) : position);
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

}  // namespace

Value within(Value positions, Extent extent) { return map(Op::Within, positions.to(DType::Int64), extent); }

Value from_start(Value positions, Extent extent) {
  const Value wide = positions.to(DType::Int64);
  return where(less(wide, 0), wide + extent, wide);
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
