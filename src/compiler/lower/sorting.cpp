#include "compiler/lower/sorting.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "compiler/ir/value_range.h"
#include "compiler/lower/families.h"

namespace kw {

namespace {

/// One program sorts this many keys.
constexpr int64_t kLongestRun = 2048;
/// A merge searches each of its runs for every key. Few keys wait for launches more than for those searches.
constexpr int64_t kFewKeys = int64_t{1} << 18;
constexpr int64_t kMostRunsOfFewKeys = 16;
constexpr int64_t kMostRuns = 4;
constexpr int64_t kSmallestGroup = 4;

Shape with_row(Value x, const Shape& row, int replaced = 1) {
  Shape shape = x.shape();
  shape.resize(shape.size() - replaced);
  shape.insert(shape.end(), row.begin(), row.end());
  return shape;
}

Value sort(Value keys, int64_t run, int64_t count) {
  return keys.sibling(keys.builder().add({Sort{run}, {keys.id()}, with_row(keys, {count}), keys.dtype()}));
}

/// With each row as [groups, length]. The last group is filled up with the lowest key.
Value in_groups(Value keys, int64_t length) {
  const int64_t groups = ceil_div(fixed(keys.extent(-1)), length);
  const Value padded = keys.sliced(keys.rank() - 1, 0, groups * length, 1, identity_of(Reducer::Max, keys.dtype()));
  return padded.reshaped(with_row(keys, {groups, length}));
}

/// Sorts each `length` keys of a row apart, and puts the first `kept` of each end to end.
Value sort_groups(Value keys, int64_t run, int64_t length, int64_t kept) {
  const Value groups = in_groups(keys, length);
  return sort(groups, run, kept).reshaped(with_row(keys, {groups.extent(-2) * kept}));
}

/// The `count` largest keys of each row, the largest first.
Value largest(Value keys, int64_t count) {
  while (fixed(keys.extent(-1)) > kLongestRun && count <= kLongestRun / 4)
    keys = sort_groups(keys, 1, kLongestRun, count);
  int64_t run = 1;
  if (fixed(keys.extent(-1)) > kLongestRun) {
    run = std::min(count, kLongestRun);
    keys = sort_groups(keys, 1, kLongestRun, run);
    const int64_t runs = typical(element_count(keys.shape())) <= kFewKeys ? kMostRunsOfFewKeys : kMostRuns;
    while (fixed(keys.extent(-1)) > runs * run) {
      const int64_t merged = std::min(count, runs * run);
      keys = sort_groups(keys, run, runs * run, merged);
      run = merged;
    }
  }
  return sort(keys, run, count);
}

DType integer_like(DType real) {
  return byte_size(real) == 8 ? DType::Int64 : (byte_size(real) == 4 ? DType::Int32 : DType::Int16);
}

int64_t largest_of(DType integer) { return std::get<int64_t>(identity_of(Reducer::Min, integer)); }

/// From a float's bits to an integer that has its order, and back.
Value flipped(Value bits) { return where(less(bits, 0), map(Op::Xor, bits, largest_of(bits.dtype())), bits); }

Value float_keys(Value x) {
  const Value bits = x.bits_as(integer_like(x.dtype()));
  return where(equal(x.widened(), x.widened()), flipped(bits), largest_of(bits.dtype()));
}

Value without_fp8(Value x) { return x.dtype() == DType::Float8 ? x.to(DType::Float16) : x; }

/// Integers that are in the order of `x`.
Value order_of(Value x) { return is_float(x.dtype()) ? where(equal(x.widened(), 0), 0, float_keys(x)) : x; }

/// The elements of each row that can be among its first `count`.
struct Contenders {
  Value x;
  Value position;
  std::optional<Value> is_inside;

  Value first(Value keys, int64_t count) const {
    const Value lowest = keys.constant(identity_of(Reducer::Max, keys.dtype()));
    return largest(is_inside ? where(*is_inside, keys, lowest) : keys, count);
  }
};

/// Of a row's groups of neighbours, the `count` with the best maxima hold them all. A maximum costs far less than a
/// sort.
Contenders contenders(Value x, bool descending, int64_t count) {
  const int last = x.rank() - 1;
  const int64_t length = fixed(x.extent(last));
  const auto size = static_cast<int64_t>(std::bit_floor<uint64_t>(
      std::min<int64_t>(kLongestRun / count, std::lround(2 * std::sqrt(ceil_div(length, count))))));
  if (length <= kLongestRun || size < kSmallestGroup || byte_size(x.dtype()) > 4 ||
      typical(element_count(x.shape())) <= kFewKeys)
    return {x, positions_along(x.builder(), x.shape(), last), std::nullopt};
  const Value order = order_of(x).to(DType::Int32);
  const Value maxima = in_groups(descending ? order : map(Op::Not, order), size).reduced(Reducer::Max, {last + 1});
  const std::optional<Value> best = sorted_positions(maxima.reshaped(with_row(x, {maxima.extent(last)})), true, count);
  if (!best) return {x, positions_along(x.builder(), x.shape(), last), std::nullopt};
  const Value members = positions_along(x.builder(), with_row(x, {count, size}), last + 1);
  const Value position = (unsqueezed(*best, last + 1) * size + members).reshaped(with_row(x, {count * size}));
  return {gather(x, last, map(Op::Min, position, length - 1)), position, less(position, length)};
}

}  // namespace

std::optional<Value> sorted_positions(Value x, bool descending, int64_t count) {
  const Contenders among = contenders(without_fp8(x), descending, count);
  const Value values = order_of(among.x);
  const std::optional<Range> range = value_range(x.builder(), values.id());
  const int64_t length = fixed(x.extent(-1));
  const auto places = static_cast<int64_t>(std::bit_ceil<uint64_t>(length));
  if (!range || places > largest_of(DType::Int32)) return std::nullopt;
  const bool is_short = (std::max(-range->low, range->high) + 1) * places < largest_of(DType::Int32);
  const Value wide = values.to(is_short ? DType::Int32 : DType::Int64);
  const Value from_end = places - 1 - among.position.to(wide.dtype());
  const Value keys = among.first((descending ? wide : map(Op::Not, wide)) * places + from_end, count);
  return map(Op::Min, places - 1 - map(Op::And, keys, places - 1), length - 1).to(DType::Int64);
}

Value leading_positions(Value x, int axis, int64_t count) {
  Value order = order_of(without_fp8(x));
  order = order.to(promote(order.dtype(), DType::Int32));
  // No float's key is the lowest integer.
  const Value taken = order.constant(identity_of(Reducer::Max, order.dtype()));
  Shape shape = x.shape();
  shape[axis] = count;
  const Value places = positions_along(x.builder(), shape, axis);
  Value positions = places;
  for (int64_t place = 0; place < count; ++place) {
    const Value best = order.reduced(Reducer::ArgMax, {axis}).part(1).to(places.dtype());
    positions = where(equal(places, place), best, positions);
    order = where(equal(positions_along(x.builder(), x.shape(), axis), best), taken, order);
  }
  return positions;
}

Value sorted_values(Value x, bool descending, int64_t count) {
  x = without_fp8(x);
  const auto directed = [&](Value keys) { return descending ? keys : map(Op::Not, keys); };
  const Contenders among = contenders(x, descending, count);
  const Value keys = float_keys(among.x);
  const Value found = among.first(directed(keys.to(promote(keys.dtype(), DType::Int32))), count);
  return flipped(directed(found).to(keys.dtype())).bits_as(x.dtype());
}

}  // namespace kw
