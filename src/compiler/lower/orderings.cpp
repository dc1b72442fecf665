#include "compiler/lower/families.h"
#include "compiler/lower/sorting.h"

namespace kw {

namespace {

/// Every element is compared with all of its row, which for short rows is still less work than the library's sort.
constexpr int64_t kLongestRow = 64;
/// An arg-max costs an element about this many comparisons. Where there are few elements, launches cost more than both.
constexpr int64_t kRankingCost = 8;
constexpr int64_t kManyElements = int64_t{1} << 17;

Value comparable(Value x) { return x.dtype() == DType::Bool ? x.to(DType::Int32) : x.widened(); }

/// NaN is the largest.
Value is_smaller(Value a, Value b) {
  return is_float(a.dtype()) ? map(Op::Not, at_most(b, a)) & equal(a, a) : less(a, b);
}

/// The positions of the elements that a stable sort puts at `first` and the `count - 1` places after it.
Value ranked_positions(Value x, int axis, bool descending, int64_t first, Extent count) {
  Builder& builder = x.builder();
  const Value own = unsqueezed(comparable(x), axis + 1);
  const Value other = unsqueezed(comparable(x), axis);
  const Value position = positions_along(builder, other.shape(), axis + 1).to(DType::Int32);
  const auto precedes = [&](Value a, Value b) { return descending ? is_smaller(b, a) : is_smaller(a, b); };
  const Value is_earlier = less(position, positions_along(builder, own.shape(), axis).to(DType::Int32));
  const Value is_ahead = where(is_earlier, map(Op::Not, precedes(own, other)), precedes(other, own));
  const Value rank = is_ahead.to(DType::Int32).sum({axis + 1}).reshaped(other.shape());

  Shape shape = x.shape();
  shape[axis] = count;
  Shape places = own.shape();
  places[axis] = count;
  const Value place = (positions_along(builder, places, axis) + first).to(DType::Int32);
  return where(equal(rank, place), position, 0).sum({axis + 1}).reshaped(shape);
}

/// Equal elements keep their order, whether or not that is asked for.
Results lower_selection(const Call& call, Value x, bool descending, int64_t first, Extent count) {
  const int axis = call.axis("dim", x.rank());
  if (is_at_most(x.extent(axis), kLongestRow)) {
    const bool takes_few = descending && first == 0 && is_float(x.dtype()) && !is_run_time(count) && fixed(count) > 0 &&
                           fixed(count) * kRankingCost <= typical(x.extent(axis)) &&
                           typical(element_count(x.shape())) >= kManyElements;
    const Value ranked =
        takes_few ? leading_positions(x, axis, fixed(count)) : ranked_positions(x, axis, descending, first, count);
    const Value positions = map(Op::Min, map(Op::Max, ranked, 0), kLongestRow - 1);
    return {gather(x, axis, positions), positions};
  }
  std::vector<int> swap = axis_range(0, x.rank());
  std::swap(swap[axis], swap.back());
  const auto selected = [&](Value sorted) { return sorted.sliced(x.rank() - 1, first, count).permuted(swap); };
  if (is_float(x.dtype()) && (call.op().results.size() == 1 || !call.wants(1)))
    return {selected(sorted_values(x.permuted(swap), descending, first + fixed(count)))};
  const std::optional<Value> positions = sorted_positions(x.permuted(swap), descending, first + fixed(count));
  return positions ? Results{gather(x, axis, selected(*positions)), selected(*positions)} : Results{};
}

/// The operand with at least one axis, and with only one if the call names none.
Value rows_of(const Call& call) {
  const Value x = call.tensor();
  return x.rank() > 0 && call.has("dim") ? x : x.reshaped({element_count(x.shape())});
}

Extent row_length(const Call& call) { return rows_of(call).extent(call.axis("dim", rows_of(call).rank())); }

Results lower_median(const Call& call) {
  const Value x = rows_of(call);
  if (is_float(x.dtype()) && call.op().results.size() == 2 && call.wants(1)) return {};
  Results results = lower_selection(call, x, false, (fixed(row_length(call)) - 1) / 2, 1);
  if (results.empty() || !is_float(x.dtype())) return results;
  const Value largest = x.widened().reduced(Reducer::Max, {call.axis("dim", x.rank())});
  return {where(equal(largest, largest), results[0].widened(), largest)};
}

/// PyTorch's own binary search, step for step, so that even boundaries out of order give its answer.
Results lower_search(const Call& call, std::string_view edges_name) {
  if (call.tensor(edges_name).rank() != 1 || call.has("sorter")) return {};
  const DType common = call.promoted("self", edges_name);
  const Value edges = comparable(call.operand(edges_name, common));
  const Value x = comparable(call.operand("self", common)).reshaped({element_count(call.shape())});
  const bool after_equal = call.flag("right") || call.text("side") == "right";
  Value start = x.sibling(call.builder().fill(int64_t{0}, x.shape(), DType::Int64));
  Value end = start + edges.extent(0);
  for (int64_t left = fixed(edges.extent(0)); left > 0; left /= 2) {
    const Value middle = map(Op::ShiftRight, start + end, 1);
    const Value edge = gather(edges, 0, map(Op::Min, middle, fixed(edges.extent(0)) - 1));
    const Value is_before = (after_equal ? less(x, edge) : at_most(x, edge)) | equal(start, end);
    start = where(is_before, start, middle + 1);
    end = where(is_before, middle, end);
  }
  return {start};
}

}  // namespace

void add_orderings(Lowerings& table) {
  table.add("sort sort.stable", [](const Call& call) {
    return lower_selection(call, rows_of(call), call.flag("descending"), 0, row_length(call));
  });
  table.add("topk", [](const Call& call) {
    return lower_selection(call, rows_of(call), call.flag("largest"), 0, call.integer("k"));
  });
  table.add("kthvalue",
            [](const Call& call) { return lower_selection(call, rows_of(call), false, call.integer("k") - 1, 1); });
  table.add("median median.dim", lower_median);
  table.add("bucketize.Tensor", [](const Call& call) { return lower_search(call, "boundaries"); });
  table.add("searchsorted.Tensor", [](const Call& call) { return lower_search(call, "sorted_sequence"); });
}

}  // namespace kw
