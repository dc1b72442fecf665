#include "compiler/tiler/tiler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "compiler/anchors/contraction/dot_loop.h"
#include "compiler/anchors/kinds.h"

namespace kw {

namespace {

/// Neighbouring programs take at most this many tiles of one side before moving along the other, so that the tiles
/// in flight share their operands in the cache.
constexpr int64_t kLongestBand = 16;
constexpr int64_t kLongestUnrolledLoop = 32;
/// Of nested loops together. Three times as many take Triton over a minute to compile.
constexpr int64_t kMostUnrolledSteps = 128;
constexpr int64_t kLongHeldRow = 8192;
constexpr int64_t kFewestTallyLanes = 1024;

/// A program that is being written, by a kernel and then by its riders.
struct Sheet {
  tile::Builder builder;
  Evaluator::Buffers buffers;
};

/// Opens a loop in which `grid` programs share `tiles` tiles, if `is_needed`. Gives the tile.
Index open_shared_loop(tile::Builder& builder, const Index& first, Extent grid, Extent tiles,
                       std::optional<tile::Value> is_needed) {
  const tile::Value turns =
      builder.masked(is_needed, builder.affine((Index(tiles) + grid - 1 - first) / grid), int64_t{0});
  const Index turn =
      builder.open_loop(builder.name(turns, "turns"), tiles_in(tiles, grid), "turn", {.may_not_run = true});
  return tile::Builder::as_index(builder.name(builder.affine(turn * grid + first), "tile"), tiles);
}

tile::Value largest_tally(tile::Builder& builder, const tile::Buffer& tallies) {
  const Extent count = element_count(tallies.shape);
  const int64_t lanes =
      round_up_to_power_of_two(is_run_time(count) ? std::max(typical(count), kFewestTallyLanes) : fixed(count));
  const int buffer = builder.buffer(tallies);
  const Index lane = builder.lanes(lanes, 0, 1, "row");
  const auto largest_at = [&](const Index& at) {
    const tile::Value tally = builder.name(builder.load(buffer, unflatten(at, tallies.shape), {{at, count}}), "tally");
    return lanes == 1 ? tally : builder.fold(Reducer::Max, tally, 0);
  };
  if (!is_run_time(count)) return largest_at(lane);
  const Index step =
      builder.open_loop(builder.number(tiles_in(count, lanes)), tiles_in(count, lanes), "tally_step", {});
  const tile::Value largest = builder.carry(builder.constant(0.0, DType::Float32), "largest");
  builder.set_next(largest, builder.apply(Op::Max, {largest, largest_at(step * lanes + lane)}));
  return builder.close_loop()[0];
}

/// A few programs look at the tallies, and share all the tiles if there is anything to do.
Index open_fallback_loop(tile::Builder& builder, const std::vector<tile::Buffer>& misfits, Extent programs,
                         const Chip& chip) {
  const int64_t grid = std::min<int64_t>(typical(programs), int64_t{2} * chip.cores);
  const Index first = builder.program_id(grid);
  const tile::Value zero = builder.constant(0.0, DType::Float32);
  tile::Value worst = zero;
  for (const tile::Buffer& misfit : misfits) worst = builder.apply(Op::Max, {worst, largest_tally(builder, misfit)});
  return open_shared_loop(builder, first, grid, programs, builder.apply(Op::Lt, {zero, builder.name(worst, "misfit")}));
}

class Tiler {
 public:
  Tiler(Sheet& sheet, const Graph& graph, const Kernel& kernel, const Space& space, const Schedule& schedule,
        const Names& names)
      : graph_(graph),
        kernel_(kernel),
        space_(space),
        schedule_(schedule),
        b_(sheet.builder),
        frame_(b_, graph, space),
        evaluator_(b_, sheet.buffers, graph, kernel, space, names,
                   [this](Frame& frame, int id) { return write_anchor(frame, id); }) {
    evaluator_.moves_boxes = schedule.moves_boxes;
    // Innermost first: where Triton can prove no axis contiguous, it gives neighbouring threads the first.
    placements_.resize(schedule.tilings.size());
    for (size_t i = placements_.size(); i-- > 0;)
      placements_[i].tile_axis = schedule.tilings[i].block > 1 ? rank_++ : -1;
    for (Placement& placement : placements_) {
      if (schedule.is_row_major && placement.tile_axis >= 0) placement.tile_axis = rank_ - 1 - placement.tile_axis;
    }
    parts_.resize(placements_.size());
    for (const Tiling& tiling : schedule.tilings) spreads_.push_back(spread_of(tiling, space));
  }

  Extent programs() const {
    const Extent all = parts_of(tilings_where([](const Tiling&) { return true; }));
    const Extent fast = parts_of(fast_tilings());
    return all / fast * band_count() * band_length() * schedule_.key_parts;
  }

  void declare_inputs() {
    for (const NodeId tensor : tensors_read(graph_, kernel_)) {
      const auto loads = [&](const Instance& instance) { return instance.is_load && instance.node == tensor; };
      if (std::any_of(space_.instances.begin(), space_.instances.end(), loads)) evaluator_.buffer(tensor);
    }
  }

  /// Writes one program's work. Gives the buffers of its partial results, if it has any.
  std::vector<tile::Buffer> write(const Index& program) {
    key_part_ = b_.named(program % schedule_.key_parts, "key_part");
    place_parts(program / schedule_.key_parts);
    const std::vector<size_t> repeated =
        tilings_where([](const Tiling& it) { return it.steps > 1 && !it.group.is_reduced; });
    if (!repeated.empty()) open_loop(repeated, false);
    write_root();
    if (!repeated.empty()) b_.close_loop();
    return std::move(partials_);
  }

 private:
  template <class Test>
  std::vector<size_t> tilings_where(const Test& test) const {
    std::vector<size_t> found;
    for (size_t i = 0; i < schedule_.tilings.size(); ++i) {
      if (test(schedule_.tilings[i])) found.push_back(i);
    }
    return found;
  }

  std::vector<size_t> tilings_of(const std::vector<int>& axes, bool only_looped) const {
    std::vector<size_t> found = tilings_where(
        [&](const Tiling& tiling) { return std::count(axes.begin(), axes.end(), tiling.group.axes[0]) > 0; });
    std::erase_if(found, [&](size_t i) { return only_looped && !is_looped(i); });
    return found;
  }

  bool is_looped(size_t tiling) const { return spreads_[tiling].steps != 1; }

  Extent parts_of(const std::vector<size_t>& tilings) const {
    Extent count = 1;
    for (const size_t i : tilings) count *= spreads_[i].parts;
    return count;
  }

  /// How many partial results each result is merged from.
  Extent partial_results() const {
    return parts_of(tilings_where([](const Tiling& it) { return it.group.is_reduced; }));
  }

  std::vector<size_t> fast_tilings() const {
    return tilings_where(
        [&](const Tiling& it) { return schedule_.fastest != Side::None && it.group.side == schedule_.fastest; });
  }

  Extent band_count() const {
    const std::vector<size_t> fast = fast_tilings();
    const bool has_bands = fast.size() == 1 && schedule_.tilings[fast[0]].parts() > kLongestBand;
    return has_bands ? tiles_in(parts_of(fast), kLongestBand) : 1;
  }

  Extent band_length() const { return tiles_in(parts_of(fast_tilings()), band_count()); }

  /// Finds this program's part of each group, and places the groups that no loop runs over.
  void place_parts(const Index& program) {
    const std::vector<size_t> fast = fast_tilings();
    std::vector<size_t> order = tilings_where([](const Tiling& it) { return it.group.side == Side::Both; });
    const size_t batch = order.size();
    for (size_t i = 0; i < placements_.size(); ++i) {
      if (schedule_.tilings[i].group.side != Side::Both && std::count(fast.begin(), fast.end(), i) == 0)
        order.push_back(i);
    }
    order.insert(order.end(), fast.begin(), fast.end());
    Shape counts;
    for (const size_t i : order) counts.push_back(spreads_[i].parts);
    const Extent bands = band_count();
    if (bands != 1) counts.back() = band_length();
    counts.insert(counts.begin() + static_cast<int>(batch), bands);
    Coordinates parts = unflatten(program, counts);
    parts.back() = parts.back() + parts[batch] * counts.back();
    parts.erase(parts.begin() + static_cast<int>(batch));
    for (size_t i = 0; i < order.size(); ++i) {
      parts_[order[i]] = b_.named(parts[i], frame_.name_of(schedule_.tilings[order[i]].group.axes) + "_part");
    }
    for (size_t i = 0; i < spreads_.size(); ++i) {
      if (!is_looped(i)) place(i, 0);
    }
  }

  void place(size_t i, const Index& step) {
    const Tiling& tiling = schedule_.tilings[i];
    Placement& placement = placements_[i];
    const std::string name = frame_.name_of(tiling.group.axes);
    placement.origin = b_.named(parts_[i] * spreads_[i].steps + step, name + "_block") * tiling.block;
    const Index lane = tiling.block > 1 ? b_.lanes(tiling.block, placement.tile_axis, rank_, name + "_lane") : Index();
    frame_.bind(tiling.group.axes, placement.origin + lane);
  }

  /// How many steps the loops that may open inside one over `outer` could write out.
  int64_t unrolled_inside(const std::vector<size_t>& outer) const {
    int64_t steps = 1;
    for (size_t i = 0; i < schedule_.tilings.size(); ++i) {
      const Tiling& tiling = schedule_.tilings[i];
      if (std::ranges::count(outer, i) == 0 && tiling.block == 1 && !frame_.is_bound(tiling.group.axes[0]))
        steps = std::min(steps * tiling.steps, kLongestUnrolledLoop);
    }
    return steps;
  }

  /// One loop over all the steps of these tilings.
  void open_loop(const std::vector<size_t>& tilings, bool backwards) {
    Shape steps;
    // The loads of all the steps go ahead, which with a long row in each would spill.
    const auto holds_long_row = [](const Tiling& it) { return it.group.is_reused && it.block >= kLongHeldRow; };
    bool is_window = schedule_.depth_block == 0 && std::ranges::none_of(schedule_.tilings, holds_long_row);
    for (const size_t i : tilings) {
      steps.push_back(spreads_[i].steps);
      is_window = is_window && schedule_.tilings[i].block == 1 && spreads_[i].parts == 1;
    }
    const Extent count = element_count(steps);
    const auto is_short = [](Extent it) { return !is_run_time(it) && fixed(it) <= kLongestUnrolledLoop; };
    const int64_t unroll = is_short(count) ? fixed(count) : (is_short(steps.back()) ? fixed(steps.back()) : 1);
    is_window = is_window && unroll * unrolled_inside(tilings) <= kMostUnrolledSteps;
    const Index step = b_.open_loop(b_.number(count), count, "step", {is_window ? static_cast<int>(unroll) : 1});
    Index position = backwards ? Index(count) - 1 - step : step;
    // Dividing would take a run-time count out of the difference, and leave a negative dividend.
    if (backwards && is_run_time(count) && steps.size() > 1)
      position = tile::Builder::as_index(b_.name(b_.affine(position), "step_back"), count);
    const Coordinates each = unflatten(position, steps);
    for (size_t i = 0; i < tilings.size(); ++i) place(tilings[i], each[i]);
  }

  /// Computes, before a loop over `tilings` opens, the reductions and contractions under `id` that it does not change.
  void hoist(int id, const std::vector<size_t>& tilings) {
    std::set<int> moving;
    for (const size_t i : tilings)
      moving.insert(schedule_.tilings[i].group.axes.begin(), schedule_.tilings[i].group.axes.end());
    for (const int behind : closure(space_, id)) {
      const Instance& instance = space_[behind];
      const bool is_fixed = std::all_of(instance.uses.begin(), instance.uses.end(),
                                        [&](int axis) { return frame_.is_bound(axis) && !moving.contains(axis); });
      if (is_fixed && !instance.own_axes.empty()) evaluator_.evaluate(frame_, behind);
    }
  }

  /// Takes those of the outermost loop out of `tilings`. That is all of them, unless a reduction under `id` has a loop
  /// of its own and follows only some: each step along the others would repeat it.
  std::vector<size_t> take_outer_loop(int id, std::vector<size_t>& tilings) const {
    std::vector<size_t> outer = tilings;
    for (const int behind : closure(space_, id)) {
      const Instance& instance = space_[behind];
      if (tilings_of(instance.own_axes, true).empty()) continue;
      std::vector<size_t> followed;
      std::ranges::copy_if(tilings, std::back_inserter(followed), [&](size_t i) {
        return std::ranges::any_of(schedule_.tilings[i].group.axes,
                                   [&](int axis) { return instance.depends_on(axis); });
      });
      if (!followed.empty() && followed.size() < outer.size()) outer = followed;
    }
    std::erase_if(tilings, [&](size_t i) { return std::ranges::count(outer, i) > 0; });
    return outer;
  }

  void write_root() {
    const std::vector<int> axes = variables_of(space_.root_at);
    std::vector<size_t> looped = tilings_of(axes, true);
    std::erase_if(looped, [&](size_t i) { return !schedule_.tilings[i].group.is_reduced; });
    int depth = 0;
    for (; !looped.empty(); ++depth) {
      hoist(space_.root, looped);
      // A last pass starts where the pass before it ended, which the cache still holds.
      const bool scans = !computed<Scan>(graph_, space_).empty();
      evaluator_.reuse = scans ? tile::Reuse::Unknown : tile::Reuse::Never;
      open_loop(take_outer_loop(space_.root, looped), !scans);
    }
    const State state = evaluator_.evaluate(frame_, space_.root);
    if (partial_results() != 1 || schedule_.key_parts > 1) {
      store_partials(state);
    } else if (const Slot* slot = graph_[kernel_.root].as<Slot>(); slot != nullptr && !slot->region.extents.empty()) {
      scatter(slot->region, state[0], axes);
    } else {
      evaluator_.store_root(frame_, state);
    }
    for (; depth > 0; --depth) b_.close_loop();
  }

  void scatter(const Region& region, tile::Value values, const std::vector<int>& axes) {
    std::optional<tile::Value> mask = b_.holds(frame_.real(axes));
    Coordinates point = frame_.at(space_.root_at);
    for (size_t i = 0; i < region.extents.size(); ++i) {
      const tile::Value position = b_.name(evaluator_.value(frame_, space_[space_.root].operands[1 + i]), "position");
      const tile::Value is_inside = evaluator_.lies_within(position, b_.number(region.extents[i], DType::Int64));
      mask = mask ? b_.apply(Op::And, {*mask, is_inside}) : is_inside;
      point.push_back(tile::Builder::as_index(position, region.extents[i]));
    }
    if (region.reducer) values = b_.broadcast(values, blocks_of(tilings_of(axes, false)));
    b_.scatter(evaluator_.buffer(graph_[kernel_.root].operands[1]), substitute(region.at, point), mask.value_or(-1),
               values, region.reducer);
  }

  void store_partials(const State& state) {
    Index part = key_part_;
    std::vector<Bound> bounds;
    for (const size_t i : tilings_where([](const Tiling& it) { return it.group.is_reduced; })) {
      part = part * spreads_[i].parts + parts_[i];
      bounds.push_back({parts_[i], spreads_[i].parts});
    }
    partials_ = evaluator_.store_partials(frame_, state, part, partial_results() * schedule_.key_parts, bounds);
  }

  State write_anchor(Frame& frame, int id) {
    const Node& node = graph_[space_[id].node];
    if (const Reduce* reduce = node.as<Reduce>()) return write_reduce(id, reduce->reducer);
    if (const Scan* scan = node.as<Scan>()) return {write_scan(space_[id], scan->reducer)};
    return write_contraction(frame, id);
  }

  State write_contraction(Frame& frame, int id) {
    const auto operand = [&](Frame& inner, int instance) { return evaluator_.value(inner, instance); };
    const AnchorSite site{b_, graph_, space_, schedule_, placements_, key_part_, frame, operand};
    for (const auto& [instance, state] : kind_of(graph_, space_).write(site)) evaluator_.keep(frame, instance, state);
    return frame.values[id];
  }

  /// The tile's extents along these tilings, and one along the others.
  FixedShape blocks_of(const std::vector<size_t>& tilings) const {
    FixedShape extents(rank_, 1);
    for (const size_t i : tilings) {
      if (placements_[i].tile_axis >= 0) extents[placements_[i].tile_axis] = schedule_.tilings[i].block;
    }
    return extents;
  }

  State write_reduce(int id, Reducer reducer) {
    const Accumulator accumulator(b_, reducer);
    std::vector<size_t> unfolded = tilings_of(space_[id].own_axes, false);
    const State lanes = accumulate(id, accumulator, tilings_of(space_[id].own_axes, true), unfolded);
    const State state = accumulator.fold(lanes, blocks_of(unfolded));
    for (size_t i = 0; i < state.size(); ++i) b_.name(state[i], accumulator.names()[i]);
    return id == space_.root && partial_results() != 1 ? state : accumulator.results(state);
  }

  /// Merges a reduction's elements over the steps of `looped`. The tilings that it folds on the way leave `unfolded`.
  State accumulate(int id, const Accumulator& accumulator, const std::vector<size_t>& looped,
                   std::vector<size_t>& unfolded) {
    const Instance& instance = space_[id];
    if (looped.empty()) {
      State state;
      for (const int operand : instance.operands) state.push_back(evaluator_.value(frame_, operand));
      if (state.size() == 1) state = accumulator.of_elements(state[0], frame_.at(instance.position));
      return accumulator.masked(b_.holds(frame_.real(instance.own_axes)), state);
    }
    for (const int operand : instance.operands) hoist(operand, looped);
    const Frame outside = frame_;
    const std::vector<Placement> placed = placements_;
    const bool comes_back = std::ranges::any_of(looped, [&](size_t i) { return schedule_.tilings[i].group.is_reused; });
    const tile::Reuse outer_reuse =
        std::exchange(evaluator_.reuse, comes_back ? tile::Reuse::Again : tile::Reuse::Unknown);
    std::vector<size_t> inner = looped;
    open_loop(take_outer_loop(id, inner), false);
    State next = accumulate(id, accumulator, inner, unfolded);
    // Beside a dot or an inner loop's tile there are no registers for another whole one, so each step is folded at
    // once.
    std::vector<size_t> folded;
    for (const size_t i : schedule_.depth_block > 0 ? looped : inner) {
      if (std::erase(unfolded, i) > 0) folded.push_back(i);
    }
    next = accumulator.fold(next, blocks_of(folded));
    State carried = accumulator.empty(next);
    for (size_t i = 0; i < carried.size(); ++i) carried[i] = b_.carry(carried[i], accumulator.names()[i]);
    next = accumulator.merge(carried, next);
    for (size_t i = 0; i < carried.size(); ++i) b_.set_next(carried[i], next[i]);
    frame_ = outside;
    placements_ = placed;
    evaluator_.reuse = outer_reuse;
    return b_.close_loop();
  }

  tile::Value write_scan(const Instance& instance, Reducer reducer) {
    const Accumulator accumulator(b_, reducer);
    const tile::Value operand = evaluator_.value(frame_, instance.operands[0]);
    if (instance.own_axes.empty()) return operand;
    ensure(instance.own_axes.size() == 1, "a scan runs along one axis");
    const size_t tiling = tilings_of(instance.own_axes, false)[0];
    const Index position = frame_.at(instance.position);
    const auto started = b_.holds({{position, position.end()}});
    const FixedShape extents = blocks_of({tiling});
    const tile::Value elements = b_.broadcast(accumulator.masked(started, {operand})[0], extents);
    const int axis = placements_[tiling].tile_axis;
    const tile::Value scanned = axis >= 0 ? b_.prefix(reducer, elements, axis) : elements;
    if (!is_looped(tiling)) return scanned;
    const State whole = accumulator.fold({elements}, extents);
    const tile::Value before = b_.carry(accumulator.empty(whole)[0], "before");
    b_.set_next(before, accumulator.merge({before}, whole)[0]);
    return accumulator.merge({before}, {scanned})[0];
  }

  const Graph& graph_;
  const Kernel& kernel_;
  const Space& space_;
  const Schedule& schedule_;
  tile::Builder& b_;
  Frame frame_;
  Evaluator evaluator_;
  int rank_ = 0;
  std::vector<Placement> placements_;  ///< by tiling
  std::vector<Spread> spreads_;        ///< by tiling
  Index key_part_;
  Coordinates parts_;  ///< by tiling
  std::vector<tile::Buffer> partials_;
};

tile::Value is_among(tile::Builder& builder, tile::Value program, int64_t first, int64_t count) {
  if (count == 1) return builder.apply(Op::Eq, {program, builder.number(first)});
  const tile::Value is_below = builder.apply(Op::Lt, {program, builder.number(first + count)});
  return first == 0 ? is_below
                    : builder.apply(Op::And, {builder.apply(Op::Le, {builder.number(first), program}), is_below});
}

/// Writes work that has no grid of its own. It starts at the program after the `taken` ones, so that few do two things.
std::vector<tile::Buffer> write_shared(tile::Builder& builder, Tiler& tiler, const Index& program, Extent grid,
                                       int64_t taken) {
  const Extent tiles = tiler.programs();
  if (tiles == grid) return tiler.write(program);
  Index tile;
  if (is_run_time(grid) || is_run_time(tiles) || fixed(tiles) > fixed(grid)) {
    const Index first = is_run_time(grid) ? program : (program + (fixed(grid) - taken % fixed(grid))) % grid;
    tile = open_shared_loop(builder, first, grid, tiles, std::nullopt);
  } else {
    const int64_t first = std::min(taken % fixed(grid), fixed(grid) - fixed(tiles));
    builder.open_loop(is_among(builder, builder.affine(program), first, fixed(tiles)), 1, "turn",
                      {.may_not_run = true});
    if (tiles != 1) tile = tile::Builder::as_index(builder.name(builder.affine(program - first), "tile"), tiles);
  }
  std::vector<tile::Buffer> partials = tiler.write(tile);
  builder.close_loop();
  return partials;
}

void write_riders(Sheet& sheet, const Graph& graph, const Kernel& kernel, const Names& names, const Chip& chip,
                  const Index& program, Extent grid, int64_t taken) {
  for (const Kernel& rider : kernel.riders) {
    const Schedule schedule = schedules_for(graph, rider, rider.space, chip)[0];
    Tiler tiler(sheet, graph, rider, rider.space, schedule, names);
    write_shared(sheet.builder, tiler, program, grid, taken);
    taken += typical(tiler.programs());
  }
}

/// A kernel that leaves cores idle gives those to its riders.
Extent grid_with_riders(const Graph& graph, const Kernel& kernel, Extent own, const Chip& chip) {
  if (is_run_time(own) || !computed<Contract>(graph, kernel.space).empty()) return own;
  int64_t all = fixed(own);
  for (const Kernel& rider : kernel.riders) all += schedules_for(graph, rider, rider.space, chip)[0].programs();
  return std::max(fixed(own), std::min<int64_t>(all, int64_t{4} * chip.cores));
}

}  // namespace

TiledKernel tile_kernel(const Graph& graph, const Kernel& kernel, const Space& space, const Schedule& schedule,
                        const Names& names, const std::vector<tile::Buffer>& misfits, const Chip& chip) {
  Sheet sheet;
  Tiler tiler(sheet, graph, kernel, space, schedule, names);
  tiler.declare_inputs();
  TiledKernel tiled;
  if (misfits.empty()) {
    const Extent own = tiler.programs();
    const Extent grid = grid_with_riders(graph, kernel, own, chip);
    const Index program = sheet.builder.program_id(grid);
    tiled.partials = write_shared(sheet.builder, tiler, program, grid, 0);
    write_riders(sheet, graph, kernel, names, chip, program, grid, typical(own));
  } else {
    tiled.partials = tiler.write(open_fallback_loop(sheet.builder, misfits, tiler.programs(), chip));
    sheet.builder.close_loop();
  }
  tiled.program = std::move(sheet.builder).finish();
  tiled.program.warps = schedule.warps;
  tiled.program.stages = schedule.stages;
  tile::verify(tiled.program);
  return tiled;
}

}  // namespace kw
