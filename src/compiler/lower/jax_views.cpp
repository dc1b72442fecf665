#include <algorithm>
#include <array>

#include "compiler/lower/families.h"
#include "compiler/lower/jax.h"

namespace kw {

namespace {

std::vector<int> axes_in(const FixedShape& numbers) { return {numbers.begin(), numbers.end()}; }

bool has(const FixedShape& numbers, size_t number) {
  return std::count(numbers.begin(), numbers.end(), static_cast<int64_t>(number)) > 0;
}

Value lower_broadcast(const Call& call, Value x) {
  const Coordinates out = axes_of(call.shape());
  Access access;
  for (const int64_t axis : integers_at(call, "broadcast_dimensions")) {
    access.coordinates.push_back(x.extent(static_cast<int>(access.coordinates.size())) == 1 ? Index() : out[axis]);
  }
  return x.viewed(call.shape(), access);
}

Value lower_reshape(const Call& call, Value x) {
  return call.has("dimensions") ? x.permuted(axes_in(integers_at(call, "dimensions"))) : x;
}

Value lower_slice(const Call& call, Value x) {
  const FixedShape starts = integers_at(call, "start_indices");
  const FixedShape steps = integers_at(call, "strides");
  for (int axis = 0; axis < x.rank(); ++axis) {
    x = x.sliced(axis, starts[axis], call.shape()[axis], steps.empty() ? 1 : steps[axis]);
  }
  return x;
}

Value lower_reverse(const Call& call, Value x) {
  for (const int axis : axes_in(integers_at(call, "dimensions"))) {
    x = x.sliced(axis, Index(x.extent(axis)) - 1, x.extent(axis), -1);
  }
  return x;
}

Value lower_tile(const Call& call, Value x) {
  Coordinates at = axes_of(call.shape());
  for (int axis = 0; axis < x.rank(); ++axis) at[axis] = at[axis] % x.extent(axis);
  return x.viewed(call.shape(), {at});
}

Value lower_pad(const Call& call, Value x) {
  const Coordinates out = axes_of(call.shape());
  Access access{out};
  for (size_t axis = 0; axis < out.size(); ++axis) {
    const FixedShape widths = integers_at(call, "padding_config", {axis});
    read_spaced(access, axis, out[axis] - widths[0], x.shape()[axis], widths[2] + 1);
  }
  const Value padding = operand_at(call, 1);
  if (const Fill* fill = padding.node().as<Fill>()) return x.viewed(call.shape(), access, Scalar(fill->value));
  Value padded = x.viewed(call.shape(), access);
  for (const Bound& bound : access.bounds) padded = where(holds(call.builder(), bound, call.shape()), padded, padding);
  return padded;
}

Value joined(const Call& call, int axis, bool is_new_axis) {
  const Shape& shape = call.shape();
  std::optional<Value> result;
  int64_t start = 0;
  for (const SourceValue& operand : call.list("operands")) {
    const Value part = is_new_axis ? unsqueezed(call.tensor(operand), axis) : call.tensor(operand);
    const Value placed = part.sliced(axis, -start, shape[axis]);
    result = result ? where(holds(call.builder(), {axes_of(shape)[axis], start}, shape), *result, placed) : placed;
    start += fixed(part.extent(axis));
  }
  return result.value_or(operand_at(call, 0));
}

Results lower_split(const Call& call) {
  const Value x = operand_at(call, 0);
  const int axis = call.axis("axis", x.rank());
  Results parts;
  int64_t start = 0;
  for (const int64_t size : call.has("sizes") ? integers_at(call, "sizes") : FixedShape(fixed(x.extent(axis)), 1)) {
    if (size == 0) return {};
    parts.push_back(x.sliced(axis, start, size));
    start += size;
  }
  return parts;
}

/// Where a window of `size` elements begins on one axis of a gather's source.
struct Start {
  size_t axis = 0;
  Value position;
  int64_t size = 1;
};

/// `x` at `at`, which is over the result's axes, moved by `starts`. A window is clamped to lie inside `x`.
Value gathered(const Call& call, Value x, const Coordinates& at, const std::vector<Start>& starts) {
  if (starts.empty()) return x.viewed(call.shape(), {at});
  Shape extents;
  Value flat(call.builder(), call.builder().fill(int64_t{0}, call.shape(), DType::Int64));
  for (const auto& [axis, position, size] : starts) {
    extents.push_back(x.shape()[axis]);
    Value here = clamp(position.to(DType::Int64), 0, fixed(extents.back()) - size);
    if (size > 1) here = here + x.sibling(call.builder().iota(at[axis], call.shape()));
    flat = extents.size() == 1 ? here.broadcast(call.shape()) : flat * extents.back() + here;
  }
  // The source becomes a view with all the chosen axes first, as one, and then the result's.
  Shape shape = call.shape();
  shape.insert(shape.begin(), element_count(extents));
  Coordinates inside = substitute(at, axes_of(call.shape(), 1));
  const Coordinates chosen = unflatten(Index::variable(0, shape[0]), extents);
  for (size_t i = 0; i < starts.size(); ++i) inside[starts[i].axis] = chosen[i];
  return gather(x.viewed(shape, {inside}), 0, unsqueezed(flat, 0)).reshaped(call.shape());
}

Value lower_dynamic_slice(const Call& call, Value x) {
  std::vector<Start> starts;
  for (size_t axis = 0; axis < call.shape().size(); ++axis) {
    const int64_t size = fixed(call.shape()[axis]);
    if (size < fixed(x.shape()[axis])) starts.push_back({axis, operand_at(call, axis + 1), size});
  }
  return gathered(call, x, axes_of(call.shape()), starts);
}

Value lower_gather(const Call& call, Value x) {
  const Value indices = operand_at(call, 1);
  const FixedShape sizes = integers_at(call, "slice_sizes");
  const FixedShape batching = integers_at(call, "operand_batching_dims");
  const Coordinates out = axes_of(call.shape());
  std::array<Coordinates, 2> batch_and_offsets;
  for (size_t axis = 0; axis < out.size(); ++axis) {
    batch_and_offsets[has(integers_at(call, "offset_dims"), axis) ? 1 : 0].push_back(out[axis]);
  }
  auto& [batch, offsets] = batch_and_offsets;
  Coordinates at(sizes.size());
  auto offset = offsets.begin();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (!has(batching, axis) && !has(integers_at(call, "collapsed_slice_dims"), axis)) at[axis] = *offset++;
  }
  for (size_t i = 0; i < batching.size(); ++i) {
    at[batching[i]] = batch[integers_at(call, "start_indices_batching_dims")[i]];
  }

  std::vector<Start> starts;
  batch.emplace_back();
  for (const int64_t axis : integers_at(call, "start_index_map")) {
    batch.back() = static_cast<int64_t>(starts.size());
    starts.push_back({static_cast<size_t>(axis), indices.viewed(call.shape(), {batch}), sizes[axis]});
  }
  Value found = gathered(call, x, at, starts);
  if (call.text("mode") != "FILL_OR_DROP") return found;
  for (const auto& [axis, narrow, size] : starts) {
    const Value position = narrow.to(DType::Int64);
    found = where(at_most(0, position) & at_most(position, fixed(x.shape()[axis]) - size), found,
                  call.scalar("fill_value"));
  }
  return found;
}

}  // namespace

void add_jax_views(Primitives& table) {
  const auto add = [&](const char* name, Value (*of)(const Call&, Value)) {
    table[name] = [of](const Call& call) { return Results{of(call, operand_at(call, 0))}; };
  };
  add("broadcast_in_dim", lower_broadcast);
  add("reshape", lower_reshape);
  add("squeeze", [](const Call& /*call*/, Value x) { return x; });
  add("transpose", [](const Call& call, Value x) { return x.permuted(axes_in(integers_at(call, "permutation"))); });
  add("slice", lower_slice);
  add("rev", lower_reverse);
  add("tile", lower_tile);
  add("pad", lower_pad);
  add("concatenate", [](const Call& call, Value x) { return joined(call, call.axis("dimension", x.rank()), false); });
  add("stack", [](const Call& call, Value x) { return joined(call, call.axis("axis", x.rank() + 1), true); });
  add("dynamic_slice", lower_dynamic_slice);
  add("gather", lower_gather);
  table["split"] = table["unstack"] = lower_split;
  table["iota"] = [](const Call& call) {
    const Index position = axes_of(call.shape())[call.integer("dimension")];
    return Results{Value(call.builder(), call.builder().iota(position, call.shape()))};
  };
}

}  // namespace kw
