#include "compiler/lower/families.h"

namespace kw {

namespace {

/// Every element is compared with all of its row, which for short rows is still less work than the library's sort.
constexpr int64_t kLongestRow = 64;

Value comparable(Value x) { return x.dtype() == DType::Bool ? x.to(DType::Int32) : x.widened(); }

/// NaN is the largest.
Value is_smaller(Value a, Value b) {
  return is_float(a.dtype()) ? map(Op::Not, at_most(b, a)) & equal(a, a) : less(a, b);
}

Value count_along(Value condition, int axis) { return condition.to(DType::Int32).sum({axis}); }

/// The positions of the elements that a stable sort puts at `first` and the `count - 1` places after it.
Value sorted_positions(Value x, int axis, bool descending, int64_t first, int64_t count) {
  Builder& builder = x.builder();
  const Value own = unsqueezed(comparable(x), axis + 1);
  const Value other = unsqueezed(comparable(x), axis);
  const Value position = positions_along(builder, other.shape(), axis + 1).to(DType::Int32);
  const auto precedes = [&](Value a, Value b) { return descending ? is_smaller(b, a) : is_smaller(a, b); };
  const Value is_earlier = less(position, positions_along(builder, own.shape(), axis).to(DType::Int32));
  const Value is_ahead = where(is_earlier, map(Op::Not, precedes(own, other)), precedes(other, own));
  const Value rank = count_along(is_ahead, axis + 1).reshaped(other.shape());

  Shape shape = x.shape();
  shape[axis] = count;
  Shape places = own.shape();
  places[axis] = count;
  const Value place = (positions_along(builder, places, axis) + first).to(DType::Int32);
  return where(equal(rank, place), position, 0).sum({axis + 1}).reshaped(shape);
}

/// Which of several equal elements an unstable kernel names is its own affair, so such positions are left to it.
Results lower_selection(const Call& call, Value x, bool descending, int64_t first, int64_t count) {
  const int axis = call.axis("dim", x.rank());
  const bool wants_positions = call.op().results.size() == 2 && call.wants(1);
  if (x.extent(axis) > kLongestRow || (wants_positions && !call.flag("stable"))) return {};
  const Value positions = sorted_positions(x, axis, descending, first, count);
  return {gather(x, axis, positions), positions};
}

/// The operand with at least one axis, and with only one if the call names none.
Value rows_of(const Call& call) {
  const Value x = call.tensor();
  return x.rank() > 0 && call.has("dim") ? x : x.reshaped({element_count(x.shape())});
}

int64_t row_length(const Call& call) { return rows_of(call).extent(call.axis("dim", rows_of(call).rank())); }

Results lower_median(const Call& call) {
  const Value x = rows_of(call);
  Results results = lower_selection(call, x, false, (row_length(call) - 1) / 2, 1);
  if (results.empty() || !is_float(x.dtype())) return results;
  const Value largest = x.widened().reduced(Reducer::Max, {call.axis("dim", x.rank())});
  return {where(equal(largest, largest), results[0].widened(), largest)};
}

Results lower_search(const Call& call, std::string_view edges_name) {
  if (call.tensor(edges_name).rank() != 1 || call.tensor(edges_name).extent(0) > kLongestRow || call.has("sorter")) {
    return {};
  }
  const DType common = call.promoted("self", edges_name);
  const Value edges = comparable(call.operand(edges_name, common));
  const Value x = unsqueezed(comparable(call.operand("self", common)), call.tensor().rank());
  const bool after_equal = call.flag("right") || call.text("side") == "right";
  return {count_along(map(Op::Not, after_equal ? less(x, edges) : at_most(x, edges)), x.rank() - 1)};
}

}  // namespace

void add_orderings(Lowerings& table) {
  table.add("sort sort.stable", [](const Call& call) {
    return lower_selection(call, rows_of(call), call.flag("descending"), 0, row_length(call));
  });
  table.add("topk", [](const Call& call) {
    if (!call.flag("sorted")) return Results{};
    return lower_selection(call, rows_of(call), call.flag("largest"), 0, call.integer("k"));
  });
  table.add("kthvalue",
            [](const Call& call) { return lower_selection(call, rows_of(call), false, call.integer("k") - 1, 1); });
  table.add("median median.dim", lower_median);
  table.add("bucketize.Tensor", [](const Call& call) { return lower_search(call, "boundaries"); });
  table.add("searchsorted.Tensor", [](const Call& call) { return lower_search(call, "sorted_sequence"); });
}

}  // namespace kw
