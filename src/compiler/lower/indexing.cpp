#include <algorithm>

#include "compiler/lower/families.h"

namespace kw {

namespace {

Value gather(Value source, int axis, Value positions) {
  return source.sibling(
      source.builder().add({Gather{axis}, {source.id(), positions.id()}, positions.shape(), source.dtype()}));
}

Results lower_gather(const Call& call) {
  const Value x = call.tensor();
  if (x.rank() == 0 || call.tensor("index").rank() != x.rank()) return {};
  return {gather(x, call.axis("dim", x.rank()), call.tensor("index"))};
}

/// x[:, i, j]. Indexed axes that are not adjacent move to the front.
Results lower_index(const Call& call) {
  Value x = call.tensor();
  std::vector<int> indexed;
  std::vector<Value> positions;
  int axis = 0;
  for (const SourceValue& item : call.list("indices")) {
    if (item.as<TensorId>() != nullptr) {
      const Value at = call.tensor(item);
      if (at.dtype() == DType::Bool || at.dtype() == DType::UInt8) return {};
      indexed.push_back(axis);
      positions.push_back(where(less(at, 0), at + x.extent(axis), at));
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
  table.add("index.Tensor _unsafe_index.Tensor", lower_index);
  table.add("embedding",
            [](const Call& call) { return Results{take(call.tensor("weight"), 0, {call.tensor("indices")})}; });
  table.add("index_select", [](const Call& call) {
    const Value x = call.tensor();
    return Results{x.rank() == 0 ? x : take(x, call.axis("dim", x.rank()), {call.tensor("index")})};
  });
}

}  // namespace kw
