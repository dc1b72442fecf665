// A Sort's kernel computes its keys as it loads them. One program sorts whole rows on chip. A row of runs that are
// sorted already is merged instead: each key's place is the number of keys before it, which a binary search of every
// run counts.

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "compiler/anchors/kinds.h"
#include "compiler/ir/value.h"
#include "compiler/tile/evaluator.h"

namespace kw {

namespace {

constexpr double kKeyStepsPerSecond = 2e12;

class SortWriter {
 public:
  SortWriter(const Graph& graph, const Kernel& kernel, const Names& names)
      : space_(kernel.space),
        sort_(space_[space_.root]),
        node_(graph[sort_.node]),
        root_(kernel.root),
        length_(fixed(graph[node_.operands[0]].shape.back())),
        count_(fixed(node_.shape.back())),
        row_at_(space_.root_at.begin(), space_.root_at.end() - 1),
        row_axes_(variables_of(row_at_)),
        rows_(space_.points(row_axes_)),
        frame_(b_, graph, space_),
        evaluator_(b_, buffers_, graph, kernel, space_, names, nullptr) {}

  tile::Program sorting(int64_t rows, int warps) && {
    const int64_t lanes = round_up_to_power_of_two(length_);
    const int64_t kept = std::clamp<int64_t>(round_up_to_power_of_two(count_), 2, lanes);
    bind_rows(b_.program_id(tiles_in(rows_, rows)) * rows + b_.lanes(rows, 0, 2, "row_lane"));
    const tile::Value keys = b_.broadcast(key_at(b_.lanes(lanes, 1, 2, "column")), {rows, lanes});
    store(b_.lanes(kept, 1, 2, "place"), b_.name(b_.largest(keys, kept), "largest"), {});
    return finished(warps);
  }

  /// Tiles are [runs, keys].
  tile::Program merging(int64_t block, int warps) && {
    const int64_t run = node_.as<Sort>()->run;
    const int64_t runs = round_up_to_power_of_two(ceil_div(length_, run));
    const int64_t blocks = ceil_div(length_, block);
    const Index program = b_.program_id(rows_ * blocks);
    bind_rows(program / blocks);
    const Index own = b_.named(program % blocks * block + b_.lanes(block, 1, 2, "column_lane"), "column");
    const tile::Value key = key_at(own);
    const Index start = b_.lanes(runs, 0, 2, "run") * run;

    const auto steps = static_cast<int64_t>(std::bit_width<uint64_t>(run));
    const Index step = b_.open_loop(b_.number(steps), steps, "step", {});
    const tile::Value ahead = b_.carry(b_.constant(int64_t{0}, DType::Int32, {runs, block}), "ahead");
    const tile::Value stride = b_.apply(Op::ShiftRight, {b_.number(int64_t{1} << (steps - 1)), b_.affine(step)});
    const tile::Value tried = b_.name(b_.apply(Op::Add, {ahead, stride}), "tried");
    const Index other = start + tile::Builder::as_index(b_.apply(Op::Sub, {tried, b_.number(1)}), 2 * run);
    const tile::Value rival = key_at(b_.named(other, "other"));
    const tile::Value is_earlier = b_.apply(Op::Lt, {b_.affine(other), b_.affine(own)});
    const tile::Value wins =
        b_.apply(Op::Where, {is_earlier, b_.apply(Op::Le, {key, rival}), b_.apply(Op::Lt, {key, rival})});
    const tile::Value exists = b_.holds({{other - start, run}, {other, length_}}).value_or(wins);
    b_.set_next(ahead, b_.apply(Op::Where, {b_.apply(Op::And, {exists, wins}), tried, ahead}));
    const tile::Value place = b_.name(b_.fold(Reducer::Sum, b_.close_loop()[0], 0), "place");

    store(tile::Builder::as_index(place, length_), key, {{own, length_}});
    return finished(warps);
  }

 private:
  void bind_rows(const Index& row) {
    if (!row_axes_.empty()) frame_.bind(row_axes_, row);
  }

  /// The lowest of all, past the row's end.
  tile::Value key_at(const Index& column) {
    Frame frame = frame_;
    frame.bind(sort_.own_axes, column);
    const tile::Value key = evaluator_.value(frame, sort_.operands[0]);
    return b_.name(b_.masked(b_.holds({{column, length_}}), key, identity_of(Reducer::Max, node_.dtype)), "key");
  }

  void store(const Index& place, tile::Value keys, std::vector<Bound> bounds) {
    for (Bound& bound : frame_.real(row_axes_)) bounds.push_back(std::move(bound));
    bounds.push_back({place, count_});
    Coordinates at = frame_.at(row_at_);
    at.push_back(place);
    b_.store(evaluator_.buffer(root_), at, bounds, keys);
  }

  tile::Program finished(int warps) {
    tile::Program written = std::move(b_).finish();
    written.warps = warps;
    tile::verify(written);
    return written;
  }

  const Space& space_;
  const Instance& sort_;
  const Node& node_;
  NodeId root_;
  int64_t length_;
  int64_t count_;
  Coordinates row_at_;
  std::vector<int> row_axes_;
  Extent rows_;
  tile::Builder b_;
  Evaluator::Buffers buffers_;
  Frame frame_;
  Evaluator evaluator_;
};

std::vector<WholeProgram> programs(const Graph& graph, const Kernel& kernel, const Chip& chip) {
  const Shape& shape = graph[graph[kernel.root].operands[0]].shape;
  const int64_t run = graph[kernel.root].as<Sort>()->run;
  const int64_t lanes = round_up_to_power_of_two(fixed(shape.back()));
  const int64_t keys = typical(element_count(shape));
  const int64_t runs = round_up_to_power_of_two(ceil_div(fixed(shape.back()), run));
  const auto depth = static_cast<int64_t>(std::bit_width<uint64_t>(run > 1 ? run : lanes));
  const double seconds = static_cast<double>(keys * depth * (run > 1 ? runs : depth)) / kKeyStepsPerSecond;
  std::vector<WholeProgram> all;
  // Keys in one thread are compared with no shuffle, but a few rows are best spread over many threads.
  const bool fills_chip = keys >= int64_t{8192} * chip.cores;
  for (const int64_t each : fills_chip ? FixedShape{16, 8, 32} : FixedShape{4, 8, 2}) {
    const int64_t rows = std::max<int64_t>(each * 128 / (run > 1 ? 2 * runs : lanes), 1);
    const int warps = run > 1 ? 4 : static_cast<int>(std::clamp<int64_t>(rows * lanes / (32 * each), 1, 16));
    const std::string name = fmt::format("tile={}x{} warps={}", run > 1 ? runs : rows, run > 1 ? rows : lanes, warps);
    if (std::ranges::count(all, name, &WholeProgram::name) > 0) continue;
    all.push_back({name, seconds, [&graph, &kernel, run, rows, warps](const Names& names) {
                     return run > 1 ? SortWriter(graph, kernel, names).merging(rows, warps)
                                    : SortWriter(graph, kernel, names).sorting(rows, warps);
                   }});
  }
  return all;
}

Refusal sort_refusal(const Graph& /*graph*/, const Kernel& /*kernel*/, const Space& /*space*/, NodeId /*taken*/,
                     const TargetMachine& /*target*/) {
  return "a sort computes only its keys";
}

}  // namespace

const KernelKind kSortKind{
    .matches = [](const Graph& graph, const Space& space) { return !computed<Sort>(graph, space).empty(); },
    .refusal = sort_refusal,
    .whole_programs = programs};

}  // namespace kw
