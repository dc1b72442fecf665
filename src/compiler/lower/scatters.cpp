#include <algorithm>
#include <limits>

#include "compiler/lower/families.h"

namespace kw {

namespace {

/// Values for a tensor, with the positions that their region's further variables take.
struct Scatter {
  Value values;
  Region region;
  std::vector<Value> positions;

  /// `target` with `given`, in the values' shape, written there.
  Value onto(Value target, Value given, std::optional<Reducer> reducer = std::nullopt) const {
    const Shape shape = values.shape();
    Node node{Update{{region.at, region.extents, reducer}},
              {given.to(target.dtype()).broadcast(shape).id(), target.id()},
              target.shape(),
              target.dtype()};
    for (const Value each : positions) node.operands.push_back(each.broadcast(shape).id());
    return target.sibling(target.builder().add(std::move(node)));
  }
};

/// `index`, which broadcasts to the values, stands for their coordinate on `axis`.
Scatter along(Value x, int axis, Value index, Value values) {
  Coordinates at = axes_of(values.shape());
  at[axis] = Index::variable(values.rank(), x.extent(axis));
  return {values, {at, {x.extent(axis)}}, {within(index, x.extent(axis))}};
}

/// What a device's atomics take.
DType atomic_type(DType dtype) {
  return is_float(dtype) ? compute_type(dtype) : (byte_size(dtype) < 4 ? DType::Int32 : dtype);
}

/// Half types are summed in float32, unless `may_round` and that would be a pass over far more than is added.
Value summed(Value x, const Scatter& scatter, bool may_round) {
  const bool is_sparse = 4 * typical(element_count(scatter.values.shape())) < typical(element_count(x.shape()));
  const DType dtype = is_float(x.dtype()) && may_round && is_sparse ? x.dtype() : atomic_type(x.dtype());
  return scatter.onto(x.to(dtype), scatter.values.to(x.dtype()), Reducer::Sum);
}

/// Floats are compared as integers that have their order, with NaN at the end that wins.
Value extreme(Value x, const Scatter& scatter, Reducer reducer) {
  const DType dtype = atomic_type(x.dtype());
  if (!is_float(dtype)) return scatter.onto(x.to(dtype), scatter.values, reducer);
  const DType integer = dtype == DType::Float64 ? DType::Int64 : DType::Int32;
  const int64_t top = std::get<int64_t>(identity_of(Reducer::Min, integer));
  const auto flipped = [&](Value bits) { return where(less(bits, 0), map(Op::Xor, bits, top), bits); };
  const auto key = [&](Value real) {
    const Value bits = real.to(dtype).bits_as(integer);
    return where(equal(real, real), flipped(bits), reducer == Reducer::Max ? top : -top - 1);
  };
  const Value keys = scatter.onto(key(x), key(scatter.values), reducer);
  return flipped(keys).bits_as(dtype);
}

/// `how` is PyTorch's name for the reduction. Products, and means of integers, are left to it.
Results reduced(Value x, const Scatter& scatter, const std::string& how, bool includes_self) {
  const bool averages = how == "mean" && is_float(x.dtype());
  const bool sums = how == "sum" || how == "add" || averages;
  if ((!sums && how != "amax" && how != "amin") || x.dtype() == DType::Float8) return {};
  const Reducer reducer = sums ? Reducer::Sum : (how == "amax" ? Reducer::Max : Reducer::Min);
  if (!includes_self) x = scatter.onto(x, x.constant(identity_of(reducer, x.dtype())));
  if (!sums) return {extreme(x, scatter, reducer)};
  if (!averages) return {summed(x, scatter, true)};
  const Value one = x.sibling(x.builder().fill(int64_t{1}, {}, DType::Int32));
  const Value counts = scatter.onto(one.constant(int64_t{includes_self}).broadcast(x.shape()), one, Reducer::Sum);
  const Value total = summed(x, scatter, false);
  return {total / map(Op::Max, counts, 1).to(total.dtype())};
}

Results written(const Call& call, const Scatter& scatter, const std::string& how) {
  if (how.empty()) return {scatter.onto(call.tensor(), scatter.values)};
  return reduced(call.tensor(), scatter, how, call.integer("include_self", 1) != 0);
}

Results lower_scatter(const Call& call, const std::string& how) {
  const Value x = call.tensor();
  const Value index = call.tensor("index");
  if (x.rank() == 0 || index.rank() != x.rank() || (call.has("src") && call.tensor("src").rank() == 0)) return {};
  const Value values = call.has("src") ? call.tensor("src").viewed(index.shape(), {axes_of(index.shape())})
                                       : call.operand("value", x.dtype()).broadcast(index.shape());
  return written(call, along(x, call.axis("dim", x.rank()), index, values), how);
}

Results lower_index_write(const Call& call, const std::string& how) {
  const Value x = call.tensor();
  Value values = call.tensor("source");
  if (x.rank() == 0 || values.rank() != x.rank()) return {};
  if (call.real("alpha", 1) != 1) values = (values.widened() * call.scalar("alpha")).to(x.dtype());
  const int axis = call.axis("dim", x.rank());
  Shape listed(x.rank(), 1);
  listed[axis] = values.extent(axis);
  return written(call, along(x, axis, call.tensor("index").reshaped(listed), values), how);
}

/// Without the leading axes of one that an assignment allows beyond `rank`.
Value trimmed(Value values, size_t rank) {
  const Shape shape = values.shape();
  return values.reshaped({shape.end() - static_cast<int>(std::min(rank, shape.size())), shape.end()});
}

/// For each element of a flat mask, how many up to it are set.
Value running_count(Value mask) {
  constexpr int64_t kRow = 2048;
  const auto scanned = [](Value x, int axis) {
    return x.sibling(x.builder().add({Scan{Reducer::Sum, axis}, {x.id()}, x.shape(), x.dtype()}));
  };
  const Value ones = mask.to(DType::Int64);
  const Extent count = mask.extent(0);
  if (is_run_time(count) || is_at_most(count, 4 * kRow)) return scanned(ones, 0);
  // One program scans a row, so a long one is cut into many.
  const Extent rows = tiles_in(count, kRow);
  const Value table = ones.sliced(0, 0, rows * kRow).reshaped({rows, kRow});
  const Value totals = table.sum({1});
  return (scanned(table, 1) + (scanned(totals, 0) - totals)).reshaped({rows * kRow}).sliced(0, 0, count);
}

/// For each set element of a flat mask, its number among them. It is an error if they are more than `count`, or if
/// `is_exact`, fewer.
Value numbered(Value mask, Extent count, bool is_exact) {
  const Value so_far = running_count(mask);
  const Value number = within(map(Op::Max, so_far - 1, 0), count);
  return is_exact ? number + within(so_far.sliced(0, Index(mask.extent(0)) - 1, 1) - count, 1) : number;
}

/// x[..., mask] = values, with the mask's first axis on `axis`.
Value masked_put(Value x, int axis, Value mask, Value values, bool accumulates) {
  Shape shape = x.shape();
  shape.erase(shape.begin() + axis + 1, shape.begin() + axis + mask.rank());
  shape[axis] = element_count(mask.shape());
  Shape listed(shape.size(), 1);
  listed[axis] = shape[axis];
  Shape given = trimmed(values, shape.size()).shape();
  given.insert(given.begin(), shape.size() - given.size(), 1);
  values = values.reshaped(given).to(x.dtype());
  if (given[axis] != 1) values = take(values, axis, {numbered(mask.reshaped({shape[axis]}), given[axis], true)});
  const Value old = x.reshaped(shape);
  if (accumulates) values = x.dtype() == DType::Bool ? old | values : (old.widened() + values.widened()).to(x.dtype());
  return where(mask.reshaped(listed), values, old);
}

/// x[:, i, j] = values. The positions' axes take the place of indexed axes that are adjacent, and else come first.
Scatter indexed(Value x, const std::vector<int>& axes, const std::vector<Value>& indices, Value values) {
  Shape listed;
  for (const Value index : indices) listed = broadcast_shapes(listed, index.shape());
  const int first = axes == axis_range(axes.front(), axes.back() + 1) ? axes.front() : 0;
  const auto is_indexed = [&](int axis) { return std::count(axes.begin(), axes.end(), axis) > 0; };
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!is_indexed(axis)) shape.push_back(x.extent(axis));
  }
  const size_t trailing = shape.size() - first;
  Coordinates others = axes_of(Shape(shape.begin(), shape.begin() + first));
  for (const Index& at : axes_of(Shape(shape.begin() + first, shape.end()), first + static_cast<int>(listed.size())))
    others.push_back(at);
  shape.insert(shape.begin() + first, listed.begin(), listed.end());
  Scatter scatter{trimmed(values, shape.size()).broadcast(shape)};
  auto other = others.begin();
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto count = static_cast<int>(scatter.positions.size());
    scatter.region.at.push_back(is_indexed(axis) ? Index::variable(scatter.values.rank() + count, x.extent(axis))
                                                 : *other++);
    if (!is_indexed(axis)) continue;
    Shape padded = indices[count].shape();
    padded.resize(padded.size() + trailing, 1);
    scatter.region.extents.push_back(x.extent(axis));
    scatter.positions.push_back(within(from_start(indices[count], x.extent(axis)), x.extent(axis)).reshaped(padded));
  }
  return scatter;
}

Results put(const Call& call, Value x, const Scatter& scatter) {
  if (!call.flag("accumulate")) return {scatter.onto(x, scatter.values)};
  return x.dtype() == DType::Float8 ? Results{} : Results{summed(x, scatter, false)};
}

Results lower_index_put(const Call& call) {
  std::vector<int> axes;
  std::vector<Value> indices;
  for (int axis = 0; axis < std::ssize(call.list("indices")); ++axis) {
    if (call.list("indices")[axis].as<TensorId>() == nullptr) continue;
    axes.push_back(axis);
    indices.push_back(call.tensor(call.list("indices")[axis]));
  }
  const Value x = call.tensor();
  const auto is_mask = [](Value index) { return index.dtype() == DType::Bool || index.dtype() == DType::UInt8; };
  if (indices.empty() || x.rank() == 0) return {};
  if (std::none_of(indices.begin(), indices.end(), is_mask))
    return put(call, x, indexed(x, axes, indices, call.tensor("values")));
  if (indices.size() > 1 || indices[0].rank() == 0) return {};
  return {masked_put(x, axes[0], indices[0].to(DType::Bool), call.tensor("values"), call.flag("accumulate"))};
}

/// Adds only where the mask is set, and checks no other index.
Results lower_masked_sum(const Call& call) {
  const Value x = call.tensor();
  const std::vector<SourceValue>& given = call.list("indices");
  if (given.size() != 1 || x.dtype() == DType::Float8) return {};
  Scatter scatter = indexed(x, {0}, {call.tensor(given[0])}, call.tensor("values"));
  const Value unchecked = call.tensor(given[0]).to(DType::Int64).reshaped(scatter.positions[0].shape());
  scatter.positions[0] = where(call.tensor("mask"), unchecked, -1);
  return {summed(x, scatter, false)};
}

Value flat(Value x) { return x.reshaped({element_count(x.shape())}); }

Results lower_put(const Call& call) {
  const Value x = flat(call.tensor());
  return put(call, x, indexed(x, {0}, {flat(call.tensor("index"))}, flat(call.tensor("source"))));
}

Results lower_index_fill(const Call& call) {
  const Value x = call.tensor();
  if (x.rank() == 0) return {};
  const Value value = call.operand("value", x.dtype());
  return {indexed(x, {call.axis("dim", x.rank())}, {flat(call.tensor("index"))}, value).onto(x, value)};
}

Results lower_masked_scatter(const Call& call) {
  const Value mask = flat(call.tensor("mask").broadcast(call.shape()));
  const Value source = flat(call.tensor("source"));
  const Value values = gather(source, 0, numbered(mask, source.extent(0), false));
  return {where(mask, values, flat(call.tensor().broadcast(call.shape())))};
}

}  // namespace

Value overwritten(Value x, Value part, Coordinates at) {
  return at == axes_of(x.shape()) ? part : Scatter{part, {std::move(at)}}.onto(x, part);
}

void add_scatters(Lowerings& table) {
  table.add("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two",
            [](const Call& call) { return lower_scatter(call, call.text("reduce")); });
  table.add("scatter_add", [](const Call& call) { return lower_scatter(call, "sum"); });
  table.add("index_copy index_reduce", [](const Call& call) { return lower_index_write(call, call.text("reduce")); });
  table.add("index_add", [](const Call& call) { return lower_index_write(call, "sum"); });
  table.add("index_fill.int_Scalar index_fill.int_Tensor", lower_index_fill);
  table.add("index_put", lower_index_put);
  table.add("_unsafe_masked_index_put_accumulate", lower_masked_sum);
  table.add("put", lower_put);
  table.add("masked_scatter", lower_masked_scatter);
}

}  // namespace kw
