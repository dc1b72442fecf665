#include <algorithm>

#include "compiler/ir/arithmetic.h"
#include "compiler/lower/families.h"

namespace kw {

namespace {

/// The windows along one spatial axis. Its expressions use the variable of the result's axis.
struct Window {
  int axis = 0;
  Index start;
  Index length;
  Extent longest = 1;
  int64_t dilation = 1;
  int64_t padding = 0;
};

using Windows = std::vector<Window>;

Windows windows_of(const Call& call, int dimensions) {
  const Value x = call.tensor();
  const Coordinates at = axes_of(call.shape());
  const FixedShape kernel = call.integers("kernel_size", dimensions);
  const FixedShape stride = call.integers("stride", dimensions);
  const FixedShape padding = call.integers("padding", dimensions);
  const FixedShape dilation = call.integers("dilation", dimensions);
  Windows windows;
  for (int i = 0; i < dimensions; ++i) {
    const int axis = x.rank() - dimensions + i;
    if (!kernel.empty()) {
      const Index start = at[axis] * (stride.empty() ? kernel[i] : stride[i]) - padding[i];
      windows.push_back({axis, start, kernel[i], kernel[i], dilation.empty() ? 1 : dilation[i], padding[i]});
      continue;
    }
    if (call.shape()[axis] == 1) {
      windows.push_back({axis, 0, x.extent(axis), x.extent(axis)});
      continue;
    }
    const int64_t from = fixed(x.extent(axis));
    const int64_t to = fixed(call.shape()[axis]);
    int64_t longest = 1;
    for (int64_t k = 0; k < to; ++k) longest = std::max(longest, ceil_div((k + 1) * from, to) - k * from / to);
    const Index start = at[axis] * from / to;
    windows.push_back({axis, start, (at[axis] * from + (from + to - 1)) / to - start, longest});
  }
  return windows;
}

/// Reduces each window. They become trailing axes of a view, unless one window is the whole tensor.
Value reduce_windows(const Call& call, const Windows& windows, Reducer reducer, Scalar fill) {
  const Value x = call.tensor();
  const auto is_whole = [&](const Window& w) {
    return call.shape()[w.axis] == 1 && w.start == 0 && w.length == x.extent(w.axis) && w.dilation == 1;
  };
  if (std::all_of(windows.begin(), windows.end(), is_whole)) {
    return x.widened().reduced(reducer, axis_range(windows[0].axis, x.rank()));
  }
  Shape shape = call.shape();
  Access access{axes_of(shape)};
  for (const Window& window : windows) {
    const Index tap = Index::variable(static_cast<int>(shape.size()), window.longest);
    shape.push_back(window.longest);
    access.coordinates[window.axis] = window.start + tap * window.dilation;
    access.bounds.push_back({access.coordinates[window.axis], x.extent(window.axis)});
    access.bounds.push_back({window.length - 1 - tap, window.longest});
  }
  // Rewrites look for a reduction of a view. A cast ahead of windows that overlap could be stored, twice as wide.
  const bool are_tiles = std::ranges::all_of(access.bounds, &Bound::always_holds) &&
                         typical(element_count(shape)) <= typical(element_count(x.shape()));
  const Value viewed = (are_tiles ? x.widened() : x).viewed(shape, access, fill).widened();
  return viewed.reduced(reducer, axis_range(x.rank(), static_cast<int>(shape.size())));
}

Value tabulated(const Call& call, const Index& value) {
  return {call.builder(), call.builder().iota(value, call.shape())};
}

Results lower_max_pool(const Call& call, int dimensions) {
  const Windows windows = windows_of(call, dimensions);
  const bool locates = call.op().results.size() == 2 && call.wants(1);
  const Value best = reduce_windows(call, windows, locates ? Reducer::ArgMax : Reducer::Max, lowest(call.dtype()));
  if (!locates) return {best};

  // From a position in the window to one in the input's plane.
  Value rest = best.part(1).reshaped(call.shape());
  Value position = rest.constant(int64_t{0});
  Extent stride = 1;
  for (auto window = windows.rbegin(); window != windows.rend(); ++window) {
    const Value at = tabulated(call, window->start) + map(Op::Fmod, rest, window->longest) * window->dilation;
    // Padding comes first only in a window of minus infinities, where eager names the first element inside.
    const Value first_inside = map(Op::Fmod, at + window->padding * window->dilation, window->dilation);
    position = position + (window->padding > 0 ? where(less(at, 0), first_inside, at) : at) * stride;
    rest = map(Op::TruncDiv, rest, window->longest);
    stride *= call.tensor().extent(window->axis);
  }
  return {best.part(0), position};
}

/// How many elements of each window count towards its divisor. What overhangs the padding never does.
Value counted(const Call& call, const Window& window) {
  const int64_t margin = call.flag("count_include_pad") ? window.padding : 0;
  const Extent extent = call.tensor().extent(window.axis);
  const Index end = window.start + window.length;
  if (!call.has("kernel_size") || (window.start.range().low >= -margin && (end - margin - 1).stays_below(extent))) {
    return tabulated(call, window.length);
  }
  // Both ends are counted from the margin's width, as nothing can be added to a run-time extent.
  return map(Op::Min, tabulated(call, end - margin), extent) -
         map(Op::Max, tabulated(call, window.start - margin), -2 * margin);
}

Results lower_average_pool(const Call& call, int dimensions) {
  if (!is_float(call.dtype())) return {};
  const Windows windows = windows_of(call, dimensions);
  const Value sum = reduce_windows(call, windows, Reducer::Sum, 0.0).reshaped(call.shape());
  if (call.has("divisor_override")) return {sum * (1 / call.real("divisor_override"))};
  Value count = counted(call, windows[0]);
  for (int i = 1; i < dimensions; ++i) count = count * counted(call, windows[i]);
  if (const auto* constant = count.node().as<Fill>()) return {sum * (1 / as_double(constant->value))};
  return {sum / count.to(sum.dtype())};
}

}  // namespace

void add_pools(Lowerings& table) {
  for (int dimensions = 1; dimensions <= 3; ++dimensions) {
    const std::string pool = "_pool" + std::to_string(dimensions) + "d";
    table.add("max" + pool + " max" + pool + "_with_indices adaptive_max" + pool,
              [=](const Call& call) { return lower_max_pool(call, dimensions); });
    table.add("avg" + pool + " adaptive_avg" + pool + (dimensions > 1 ? " _adaptive_avg" + pool : ""),
              [=](const Call& call) { return lower_average_pool(call, dimensions); });
  }
}

}  // namespace kw
