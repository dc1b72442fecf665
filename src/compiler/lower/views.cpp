#include <algorithm>
#include <limits>
#include <utility>

#include "compiler/lower/families.h"

namespace kw {

namespace {

constexpr int64_t kToTheEnd = std::numeric_limits<int64_t>::max();

int from_front(int64_t axis, int rank) { return static_cast<int>(axis < 0 ? axis + rank : axis); }

/// A slice's first position, by Python's rules.
Index slice_start(const Call& call, Extent extent, Extent count) {
  const Extent start = call.extent("start");
  if (!is_run_time(extent) && !is_run_time(start))
    return std::clamp<int64_t>(fixed(start) + (fixed(start) < 0 ? fixed(extent) : 0), 0, fixed(extent));
  // The slice is not empty, and one that runs to the end is as long as is left.
  if (start.factor() >= 0) return start;
  if (call.integer("step") == 1 && call.extent("end", kToTheEnd) == kToTheEnd) return Index(extent) - count;
  if (const Index from_end = Index(extent) + start; from_end.range().low >= 0) return from_end;
  throw NeedsFixedSize("a slice may start before its tensor");
}

Index selected(const Call& call, Extent extent) {
  const Extent position = call.extent("index");
  return Index(position) + (position.factor() < 0 ? extent : 0);
}

/// The counts are equal even where that does not show in their run-time sizes, as in (n) to (n // 2, 2).
Results lower_view(const Call& call) {
  const Value x = call.tensor();
  if (element_count(x.shape()) == element_count(call.shape())) return {x};
  return {x.viewed(call.shape(), {unflatten(flatten(axes_of(call.shape()), call.shape()), x.shape())})};
}

Results lower_permute(const Call& call) {
  std::vector<int> order;
  for (const int64_t axis : call.integers("dims")) order.push_back(from_front(axis, call.tensor().rank()));
  return {call.tensor().permuted(order)};
}

Results lower_transpose(const Call& call) {
  const Value x = call.tensor();
  if (x.rank() < 2) return {x};
  std::vector<int> order = axis_range(0, x.rank());
  std::swap(order[call.axis("dim0", x.rank())], order[call.has("dim1") ? call.axis("dim1", x.rank()) : 1]);
  return {x.permuted(order)};
}

Results lower_slice(const Call& call) {
  const Value x = call.tensor();
  const int axis = call.axis("dim", x.rank());
  return {
      x.sliced(axis, slice_start(call, x.extent(axis), call.shape()[axis]), call.shape()[axis], call.integer("step"))};
}

Results lower_select(const Call& call) {
  const Value x = call.tensor();
  const int axis = call.axis("dim", x.rank());
  return {x.sliced(axis, selected(call, x.extent(axis)), 1)};
}

Results lower_split(const Call& call) {
  const Value x = call.tensor();
  const int axis = call.axis("dim", x.rank());
  Results pieces;
  Index start;
  for (const SourceResult& piece : call.op().results) {
    const Extent count = piece.shape.size() < x.shape().size() ? 1 : piece.shape[axis];
    pieces.push_back(x.sliced(axis, start, count));
    start = start + count;
  }
  return pieces;
}

Results lower_flip(const Call& call) {
  Value x = call.tensor();
  if (x.rank() == 0) return {x};
  for (const int64_t named : call.integers("dims")) {
    const int axis = from_front(named, x.rank());
    x = x.sliced(axis, Index(x.extent(axis)) - 1, x.extent(axis), -1);
  }
  return {x};
}

Results lower_roll(const Call& call) {
  const FixedShape shifts = call.integers("shifts");
  FixedShape axes = call.integers("dims");
  Value x = call.tensor();
  if (axes.empty() || x.rank() == 0) {
    x = x.reshaped({element_count(x.shape())});
    axes = {0};
  }
  Coordinates at = axes_of(x.shape());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = from_front(axes[i], x.rank());
    at[axis] = (at[axis] - shifts[i]) % fixed(x.extent(axis));
  }
  return {x.viewed(x.shape(), {at})};
}

Results lower_repeat(const Call& call) {
  const Value x = call.tensor();
  const Coordinates axes = axes_of(call.shape());
  Coordinates at(axes.end() - x.rank(), axes.end());
  for (int axis = 0; axis < x.rank(); ++axis) at[axis] = at[axis] % x.extent(axis);
  return {x.viewed(call.shape(), {at})};
}

Results lower_unfold(const Call& call) {
  const Value x = call.tensor();
  if (x.rank() == 0) return {x};
  const int axis = call.axis("dimension", x.rank());
  Coordinates at = axes_of(call.shape());
  at[axis] = at[axis] * call.integer("step") + at.back();
  at.pop_back();
  return {x.viewed(call.shape(), {at})};
}

Results lower_im2col(const Call& call) {
  const Value x = call.tensor();
  const FixedShape kernel = call.integers("kernel_size", 2);
  const FixedShape dilation = call.integers("dilation", 2);
  const FixedShape padding = call.integers("padding", 2);
  const FixedShape stride = call.integers("stride", 2);
  const int first = x.rank() - 2;

  Shape shape = x.shape();
  shape.resize(first + 4);
  for (int i = 0; i < 2; ++i) {
    shape[first + i] = kernel[i];
    shape[first + 2 + i] =
        (fixed(x.extent(first + i)) + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) / stride[i] + 1;
  }
  const Coordinates axes = axes_of(shape);
  Access access{{axes.begin(), axes.begin() + first}};
  for (int i = 0; i < 2; ++i) {
    access.coordinates.push_back(axes[first + 2 + i] * stride[i] + axes[first + i] * dilation[i] - padding[i]);
    access.bounds.push_back({access.coordinates.back(), x.extent(first + i)});
  }
  return {x.viewed(shape, access)};
}

/// Where each element of a diagonal of this shape lies in the tensor.
Coordinates diagonal_of(const Call& call, const Shape& shape) {
  const Value x = call.tensor();
  const int64_t offset = call.integer("offset");
  const Coordinates axes = axes_of(shape);
  Coordinates at;
  for (int axis = 0, next = 0; axis < x.rank(); ++axis) {
    if (axis == call.axis("dim1", x.rank())) {
      at.push_back(axes.back() + std::max<int64_t>(-offset, 0));
    } else if (axis == call.axis("dim2", x.rank())) {
      at.push_back(axes.back() + std::max<int64_t>(offset, 0));
    } else {
      at.push_back(axes[next++]);
    }
  }
  return at;
}

Results lower_triangle(const Call& call, bool upper) {
  const Value x = call.tensor();
  const Coordinates at = axes_of(x.shape());
  const Index above = at[x.rank() - 1] - at[x.rank() - 2] - call.extent("diagonal");
  const Index inside = upper ? above : above * -1;
  return {where(holds(call.builder(), {inside, inside.end()}, x.shape()), x, 0)};
}

std::vector<Value> pieces_of(const Call& call, int axis) {
  const bool stacks = call.op().target == "aten.stack.default";
  std::vector<Value> pieces;
  for (const SourceValue& item : call.list("tensors")) {
    const Value piece = call.tensor(item);
    if (element_count(piece.shape()) == 0) continue;
    Shape shape = call.shape();
    shape[axis] = stacks ? 1 : piece.extent(axis);
    pieces.push_back(piece.to(call.dtype()).reshaped(shape));
  }
  return pieces;
}

Results lower_concatenation(const Call& call) {
  const int axis = call.axis("dim", static_cast<int>(call.shape().size()));
  if (call.list("tensors").size() > kMostConcatenated) return {};
  return {concatenated(pieces_of(call, axis), axis, call.shape()[axis])};
}

/// `x` with `piece` at start, start + step, ... along an axis.
Value with_slice(Value x, Value piece, int axis, const Index& start, int64_t step) {
  Coordinates at = axes_of(piece.shape());
  at[axis] = at[axis] * step + start;
  return overwritten(x, piece, at);
}

Results lower_slice_scatter(const Call& call) {
  const Value x = call.tensor();
  const int axis = call.axis("dim", x.rank());
  const Value piece = call.tensor("src");
  if (piece.rank() != x.rank()) return {};  // PyTorch's kernel raises the error that tracing does not
  return {with_slice(x, piece, axis, slice_start(call, x.extent(axis), piece.extent(axis)), call.integer("step"))};
}

Results lower_select_scatter(const Call& call) {
  const Value x = call.tensor();
  const int axis = call.axis("dim", x.rank());
  Shape shape = x.shape();
  shape[axis] = 1;
  return {with_slice(x, call.tensor("src").reshaped(shape), axis, selected(call, x.extent(axis)), 1)};
}

Results lower_pad(const Call& call) {
  const Shape pads = call.extents("pad");
  const std::string mode = call.has("mode") ? call.text("mode") : "constant";
  const auto padded_axes = static_cast<int>(pads.size() / 2);
  Value x = call.tensor();
  const int first = x.rank() - padded_axes;
  const Scalar fill = call.has("value") ? call.scalar("value") : int64_t{0};
  const Shape padded(call.shape().begin() + first, call.shape().end());
  Coordinates wrapped = axes_of(call.shape());
  std::vector<Value> positions;
  for (int axis = first; axis < x.rank(); ++axis) {
    const Extent before = pads[2 * static_cast<size_t>(x.rank() - 1 - axis)];

    if (mode == "constant") {
      x = x.sliced(axis, -before, call.shape()[axis], 1, fill);
    } else if (mode == "circular") {
      wrapped[axis] = (wrapped[axis] - fixed(before)) % fixed(x.extent(axis));
    } else {
      const Value at = positions_along(call.builder(), padded, axis - first) - before;
      const Value last = at.number(x.extent(axis)) - 1;
      positions.push_back(mode == "reflect" ? last - map(Op::Abs, last - map(Op::Abs, at)) : clamp(at, 0, last));
    }
  }
  if (mode != "circular") return {positions.empty() ? x : take(x, first, positions)};
  // Circular padding crops before it wraps.
  if (std::any_of(pads.begin(), pads.end(), [](Extent pad) { return pad.factor() < 0; })) return {};
  return {x.viewed(call.shape(), {wrapped})};
}

/// Where each element of a strided view of this shape lies in the tensor, which capture has made contiguous.
Coordinates strided_in(const Call& call, const Shape& shape) {
  const Shape strides = call.extents("stride");
  const Coordinates axes = axes_of(shape);
  Index offset = call.extent("storage_offset");
  for (size_t axis = 0; axis < axes.size(); ++axis) offset = offset + axes[axis] * strides[axis];
  return unflatten(offset, call.tensor().shape());
}

}  // namespace

Value unsqueezed(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return x.reshaped(shape);
}

Results lower_as_join(const Call& call) {
  const int axis = call.axis("dim", static_cast<int>(call.shape().size()));
  if (is_run_time(call.shape()[axis])) return {};
  std::vector<NodeId> pieces;
  for (const Value piece : pieces_of(call, axis)) pieces.push_back(piece.id());
  if (pieces.size() > 1) pieces = {call.builder().add({Join{axis}, pieces, call.shape(), call.dtype()})};
  return {Value(call.builder(), pieces[0])};
}

void add_views(Lowerings& table) {
  // The captured result's shape and dtype say all that these do.
  table.add("squeeze squeeze.dim squeeze.dims unsqueeze expand alias detach clone _to_copy lift_fresh_copy",
            [](const Call& call) { return Results{call.tensor()}; });
  table.add("copy", [](const Call& call) { return Results{call.tensor("src")}; });
  table.add("view.dtype", [](const Call& call) -> Results {
    const Value x = call.tensor();
    if (byte_size(x.dtype()) != byte_size(call.dtype()) || std::min(x.dtype(), call.dtype()) == DType::Bool ||
        std::max(x.dtype(), call.dtype()) == DType::Float8)
      return {};
    return {x.bits_as(call.dtype())};
  });
  table.add("view _unsafe_view", lower_view);
  for (const auto& [name, region] : {std::pair{"as_strided", &strided_in}, std::pair{"diagonal", &diagonal_of}}) {
    table.add(name, [place = region](const Call& call) {
      return Results{call.tensor().viewed(call.shape(), {place(call, call.shape())})};
    });
    table.add(name + std::string("_scatter"), [place = region](const Call& call) {
      return Results{overwritten(call.tensor(), call.tensor("src"), place(call, call.tensor("src").shape()))};
    });
  }
  table.add("permute", lower_permute);
  table.add("transpose.int t", lower_transpose);
  table.add("slice.Tensor", lower_slice);
  table.add("select.int", lower_select);
  table.add("split.Tensor split_with_sizes unbind.int", lower_split);
  table.add("flip", lower_flip);
  table.add("roll", lower_roll);
  table.add("repeat", lower_repeat);
  table.add("unfold", lower_unfold);
  table.add("im2col", lower_im2col);
  table.add("tril", [](const Call& call) { return lower_triangle(call, false); });
  table.add("triu", [](const Call& call) { return lower_triangle(call, true); });
  table.add("cat stack", lower_concatenation);
  table.add("slice_scatter", lower_slice_scatter);
  table.add("select_scatter", lower_select_scatter);
  table.add("constant_pad_nd pad", lower_pad);
}

}  // namespace kw
