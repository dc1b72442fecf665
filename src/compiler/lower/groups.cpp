// Work on groups whose sizes are on the device, as the tokens of a mixture of experts are.
//
// A grouped matmul becomes a batch of ordinary ones. Each group's rows are cut into tiles, of which the last is padded,
// so that a tile multiplies by one group's matrix. The host knows only a bound on the number of tiles:
//
//     result[m] = padded[slot[m]]        padded[t] = used[t] ? x[rows[t]] @ w[group[t]] : 0
//
// The gathers are the kernel's prologue. A second such matmul reads the first one's tiles as they lie, so the work
// between the two becomes an epilogue.

#include <fmt/core.h>

#include <map>

#include "compiler/lower/families.h"

namespace kw {

namespace {

/// Comparing each element with every bin takes less time than atomics, up to this many comparisons.
constexpr int64_t kMostBinTests = int64_t{1} << 24;
constexpr int64_t kSpreadBins = int64_t{1} << 15;
constexpr int64_t kMostCopies = 256;
constexpr int64_t kRunInCopy = 256;

/// No more than half of an average group, so that little is padding.
int64_t tile_rows(Extent rows, Extent groups) {
  const int64_t average = typical(rows) / typical(groups);
  return average >= 96 ? 128 : (average >= 24 ? 64 : 16);
}

Extent most_tiles(Extent rows, int64_t groups, int64_t tile) {
  if (!is_run_time(rows)) {
    const int64_t filled = std::min(groups, fixed(rows));
    return filled + (fixed(rows) - filled) / tile;
  }
  Size tiles{fmt::format("({} // {} + {})", spelled_whole(rows), tile, groups), typical(rows) / tile + groups};
  add_size_names(rows, tiles.names);
  return Extent(tiles);
}

/// For each of `count` positions, how many of the `ends` are at or before it.
Value ends_before(Value ends, Extent count) {
  const Shape shape{count, ends.extent(0)};
  const Value position = positions_along(ends.builder(), shape, 0).to(ends.dtype());
  return at_most(ends, position).to(DType::Int32).sum({1}).reshaped({count});
}

class Tiles {
 public:
  /// `ends` are the groups' ends among `rows` rows.
  Tiles(Value ends, Extent rows)
      : rows_(rows),
        size_(tile_rows(rows, ends.extent(0))),
        count_(most_tiles(rows, fixed(ends.extent(0)), size_)),
        group_(ends),
        row_(ends),
        slot_(ends) {
    Builder& builder = ends.builder();
    const Value starts = ends.sliced(0, -1, ends.extent(0));
    const Value tiles = map(Op::TruncDiv, map(Op::Max, ends - starts, 0) + (size_ - 1), size_);
    const Value tile_ends = ends.sibling(builder.add({Scan{}, {tiles.id()}, tiles.shape(), tiles.dtype()}));
    const Value shift = (tile_ends - tiles) * size_ - starts;
    group_ = ends_before(tile_ends, count_);
    const Shape shape{count_, size_};
    const Value padded = ends.sibling(builder.iota(flatten(axes_of(shape), shape), shape)).to(DType::Int32);
    row_ = padded - unsqueezed(gather(shift, 0, group_), 1);
    slot_ = positions_along(builder, {rows}, 0).to(DType::Int32) + gather(shift, 0, ends_before(ends, rows));
    groups_ = ends.extent(0);
  }

  /// `x` [rows, k] times `weights` [groups, k, n].
  Value product(Value x, Value weights, Precision precision, DType dtype) {
    const Shape shape{count_, size_, weights.extent(2)};
    const Coordinates at = axes_of(Shape{count_, size_, weights.extent(2), x.extent(1)});
    const Contract how{{x.extent(1)}, {{at[0], at[1], at[3]}}, {{at[0], at[3], at[2]}}, precision};
    const Value sums = x.sibling(x.builder().contract(tiled(x).id(), take(weights, 0, {group_}).id(), shape, how));
    const Value is_used = less(group_, groups_).reshaped({count_, 1, 1});
    return take(where(is_used, sums, 0).to(dtype).reshaped({count_ * size_, shape[2]}), 0, {slot_});
  }

 private:
  /// `x`, whose first axis is the rows, with that axis as [tiles, rows of a tile]. Padding holds anything.
  Value tiled(Value x) {
    const auto known = tiled_.find(x.id());
    return known != tiled_.end() ? known->second : tiled_.emplace(x.id(), moved_to_tiles(x)).first->second;
  }

  Value moved_to_tiles(Value x) {
    const Node node = x.node();  // NOLINT(performance-unnecessary-copy-initialization): adding nodes moves them
    Shape shape = node.shape;
    shape[0] = size_;
    shape.insert(shape.begin(), count_);
    if (node.is<Fill>()) return x.constant(node.as<Fill>()->value).broadcast(shape);
    if (node.is<Map>() && is_float(node.dtype)) {
      Node moved{node.operation, {}, shape, node.dtype, node.source};
      for (const NodeId operand : node.operands) moved.operands.push_back(tiled(x.sibling(operand)).id());
      return x.sibling(x.builder().add(std::move(moved)));
    }
    if (const View* view = node.as<View>(); view != nullptr && keeps_rows(x, view->access)) {
      Coordinates point = axes_of(shape);
      const Index tile = point[0];
      point.erase(point.begin());
      Access access = view->access.at(point);
      access.coordinates.insert(access.coordinates.begin(), tile);
      return tiled(x.sibling(node.operands[0])).viewed(shape, access, view->fill);
    }
    if (const std::optional<Value> positions = row_positions(x)) {
      const Value source = x.sibling(node.operands[0]);
      if (positions->id() == slot_.to(DType::Int64).id() && source.extent(0) == count_ * size_)
        return source.reshaped(shape);
      return take(source, 0, {take(*positions, 0, {row_})});
    }
    return take(x, 0, {row_});
  }

  /// Whether each row of a view comes from the same row of its operand.
  bool keeps_rows(Value x, Access access) const {
    const Value source = x.sibling(x.node().operands[0]);
    if (source.rank() == 0 || source.extent(0) != rows_ || access.coordinates[0].as_variable() != 0) return false;
    access.coordinates[0] = 0;
    return !access.uses(0);
  }

  /// The rows that `x` takes, if it is a gather of whole rows.
  std::optional<Value> row_positions(Value x) const {
    const Node& node = x.node();
    if (!node.is<Gather>() || node.as<Gather>()->axis != 0) return std::nullopt;
    const Value positions = x.sibling(node.operands[1]);
    const Shape source = x.sibling(node.operands[0]).shape();
    const View* view = positions.node().as<View>();
    if (view == nullptr || !std::equal(source.begin() + 1, source.end(), node.shape.begin() + 1)) return std::nullopt;
    const View spread = *view;
    for (int axis = 1; axis < x.rank(); ++axis) {
      if (spread.access.uses(axis)) return std::nullopt;
    }
    return x.sibling(positions.node().operands[0]).viewed({rows_}, spread.access, spread.fill);
  }

  Extent rows_;
  int64_t size_;
  Extent count_;
  Extent groups_;
  Value group_;  ///< of each tile, or `groups_` if it is unused
  Value row_;    ///< at each place of each tile
  Value slot_;   ///< the place of each row
  std::map<NodeId, Value> tiled_;
};

/// Groups along the sum or along the columns, as a backward pass has, are left to the library.
Results lower_grouped_matmul(const Call& call) {
  const Value x = call.tensor();
  const Value weights = call.tensor("mat2");
  if (x.rank() != 2 || weights.rank() != 3 || !call.has("offs") || call.has("bias")) return {};
  return {
      Tiles(call.tensor("offs").to(DType::Int32), x.extent(0)).product(x, weights, call.op().precision, call.dtype())};
}

/// How often each position below `extent` occurs.
Value occurrences(Value positions, Extent extent) {
  Builder& builder = positions.builder();
  if (typical(positions.extent(0) * extent) <= kMostBinTests) {
    const Value bin = positions_along(builder, {extent, 1}, 0).to(positions.dtype());
    return equal(bin, positions).to(DType::Int32).sum({1}).reshaped({extent});
  }
  // Atomic additions to one line of the cache go one after the other, so runs of positions take turns among copies.
  const Extent copies = std::clamp<int64_t>(kSpreadBins / typical(extent), 1, kMostCopies);
  const Index copy = Index::variable(0, positions.extent(0)) / kRunInCopy % copies;
  const Region region{{copy, Index::variable(1, extent)}, {extent}, Reducer::Sum};
  const std::vector<NodeId> operands{builder.fill(int64_t{1}, positions.shape(), DType::Int32),
                                     builder.fill(int64_t{0}, {copies, extent}, DType::Int32),
                                     positions.to(DType::Int64).id()};
  const Value counts = positions.sibling(builder.add({Update{region}, operands, {copies, extent}, DType::Int32}));
  return (copies == 1 ? counts : counts.sum({0})).reshaped({extent});
}

Results lower_histogram(const Call& call) {
  const double low = call.real("min");
  const double high = call.real("max");
  const Value given = call.tensor();
  if (low >= high || (is_float(given.dtype()) && byte_size(given.dtype()) < 4)) return {};
  const Extent count = element_count(given.shape());
  const int64_t bins = call.integer("bins");
  const Value x = given.reshaped({count}).to(is_float(given.dtype()) ? given.dtype() : DType::Int64);
  const Value scaled = map(is_float(x.dtype()) ? Op::Div : Op::TruncDiv, (x - low) * bins, x.constant(high) - low);
  const Value bin = map(Op::Min, scaled, bins - 1).to(DType::Int32);
  return {occurrences(where(at_most(low, x) & at_most(x, high), bin, -1), bins)};
}

}  // namespace

void add_groups(Lowerings& table) {
  table.add("_grouped_mm", lower_grouped_matmul);
  table.add("histc", lower_histogram);
}

}  // namespace kw
