#include "compiler/targets/pallas/pallas_blocks.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

namespace kw {

namespace {

using tile::Statement;

/// An axis of a view. `tile_axis` runs along it, if any does.
struct ViewAxis {
  int64_t stride = 0;  ///< 0 for an axis of extent one that is there to give the block the tile's rank
  int64_t extent = 1;
  int tile_axis = -1;
};

/// An offset, as lanes with a stride for each tile axis, from a scalar origin.
struct Footing {
  const Statement* statement = nullptr;
  FixedShape shape;
  FixedShape strides;
  Coordinates lanes;
  Index origin;
};

class Finder {
 public:
  explicit Finder(const Sources& sources) : sources_(sources), program_(sources.program) {}

  BlockViews find() && {
    for (size_t buffer = 0; buffer < program_.buffers.size(); ++buffer) {
      const FixedShape shape = fixed(program_.buffers[buffer].shape);
      std::optional<BlockView> view = view_of(buffer, shape);
      if (!view) view = view_of(buffer, {element_count(shape)});
      found_.of_buffer.push_back(view.value_or(BlockView{{element_count(shape)}}));
    }
    return std::move(found_);
  }

  std::optional<Box> box_of(const Statement& access, const FixedShape& shape) const {
    const std::optional<Footing> footing = footing_of(access);
    if (!footing) return {};
    const std::vector<ViewAxis> axes = axes_for(shape, footing->strides);
    const std::optional<Coordinates> origin = origin_on(axes, *footing);
    if (axes.empty() || !origin) return {};
    Box box;
    const std::optional<tile::Value> mask = mask_of(access);
    std::vector<tile::Value> others = mask ? sources_.conditions(*mask) : std::vector<tile::Value>{};
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i].stride == 0) continue;
      box.shape.push_back(axes[i].extent);
      box.starts.push_back((*origin)[i]);
      box.tile_axes.push_back(axes[i].tile_axis);
      const Index position = (*origin)[i] + (axes[i].tile_axis >= 0 ? footing->lanes[axes[i].tile_axis] : Index());
      std::erase_if(others, [&](tile::Value it) { return limit_on(it, position) == axes[i].extent; });
    }
    box.is_clipped = others.empty();
    return box;
  }

 private:
  bool follows_program(const Index& index) const {
    const std::vector<int> variables = sources_.expanded(index, true).variables();
    return std::all_of(variables.begin(), variables.end(),
                       [&](int value) { return sources_.as<tile::ProgramId>(value) != nullptr; });
  }

  /// The number that `condition` holds `position` below, if that is what it does.
  std::optional<int64_t> limit_on(tile::Value condition, const Index& position) const {
    const auto* apply = sources_.as<tile::Apply>(condition);
    if (apply == nullptr || apply->op != Op::Lt) return {};
    const std::vector<tile::Value>& sides = sources_.of(condition)->operands;
    const auto* limit = sources_.as<tile::Constant>(sides[1]);
    if (limit == nullptr) return {};
    const auto number = static_cast<int64_t>(as_double(limit->value));
    const bool is_position = position.as_variable() == sides[0] ||
                             sources_.expanded(Index::variable(sides[0], number + 1), false) == position;
    return is_position ? std::optional(number) : std::nullopt;
  }

  /// Whether `mask` is set only where `position` is below `extent`.
  bool keeps_below(tile::Value mask, const Index& position, int64_t extent) const {
    return std::ranges::any_of(sources_.conditions(mask),
                               [&](tile::Value it) { return limit_on(it, position).value_or(extent + 1) <= extent; });
  }

  std::optional<Footing> footing_of(const Statement& access) const {
    Footing footing{&access, access_shape(program_, access)};
    footing.origin = sources_.expanded(offset_of(access), false);
    footing.strides.resize(footing.shape.size());
    footing.lanes.resize(footing.shape.size());
    for (const Index::Term& term : std::vector(footing.origin.terms())) {
      const auto is_scalar = [&](int value) { return program_.values[value].shape.empty(); };
      if (std::ranges::all_of(Index::of(term).variables(), is_scalar)) continue;
      if (term.dividend) return {};
      const int axis = long_axis(program_.values[term.variable].shape);
      if (sources_.as<tile::Lanes>(term.variable) == nullptr || fixed(term.factor) < 0 || footing.strides[axis] != 0)
        return {};
      footing.strides[axis] = fixed(term.factor);
      footing.lanes[axis] = Index::variable(term.variable, fixed(term.size));
      footing.origin = footing.origin - Index::of(term);
    }
    for (size_t axis = 0; axis < footing.shape.size(); ++axis) {
      if (footing.lanes[axis].range().high + 1 != footing.shape[axis]) return {};
    }
    return footing.origin.constant() >= 0 ? std::optional(footing) : std::nullopt;
  }

  /// The axes of `shape`, cut where the lanes' strides fall inside one. Empty if they do not nest.
  static std::vector<ViewAxis> axes_for(const FixedShape& shape, const FixedShape& lane_strides) {
    const FixedShape own = fixed(contiguous_strides(extents_of(shape)));
    std::set<int64_t, std::greater<>> strides(lane_strides.begin(), lane_strides.end());
    for (size_t axis = 0; axis < shape.size(); ++axis) strides.insert(shape[axis] > 1 ? own[axis] : 1);
    strides.insert(1);
    strides.erase(0);
    std::vector<ViewAxis> axes;
    int64_t outer = element_count(shape);
    for (const int64_t stride : strides) {
      if (outer % stride != 0 || std::count(lane_strides.begin(), lane_strides.end(), stride) > 1) return {};
      const auto lane = std::find(lane_strides.begin(), lane_strides.end(), stride);
      axes.push_back(
          {stride, outer / stride, lane == lane_strides.end() ? -1 : static_cast<int>(lane - lane_strides.begin())});
      outer = stride;
    }
    for (int missing = 0; missing < std::ssize(lane_strides); ++missing) {
      if (lane_strides[missing] != 0) continue;
      axes.insert(std::find_if(axes.begin(), axes.end(), [&](const ViewAxis& it) { return it.tile_axis > missing; }),
                  {0, 1, missing});
    }
    return axes;
  }

  /// The origin on each axis. Nothing if an element that is touched could lie past the end of an inner axis.
  std::optional<Coordinates> origin_on(const std::vector<ViewAxis>& axes, const Footing& footing) const {
    Coordinates starts;
    Index rest = footing.origin;
    bool is_outermost = true;
    for (const ViewAxis& axis : axes) {
      Index& start = starts.emplace_back();
      if (axis.stride == 0) continue;
      start = rest.constant() / axis.stride;
      for (const Index::Term& term : rest.terms()) {
        if (fixed(term.factor) % axis.stride == 0) start = start + Index::of(term) / axis.stride;
      }
      rest = rest - start * axis.stride;
      const Index position = start + (axis.tile_axis >= 0 ? footing.lanes[axis.tile_axis] : Index());
      const std::optional<tile::Value> mask = mask_of(*footing.statement);
      const bool is_inside = std::exchange(is_outermost, false) || position.range().high < axis.extent ||
                             (mask && keeps_below(*mask, position, axis.extent));
      if (start.range().low < 0 || !is_inside) return {};
    }
    return starts;
  }

  /// Sets the block and its index on one axis, and leaves in `starts` what the kernel adds.
  void place_block(BlockView& view, const ViewAxis& axis, Coordinates& starts, const FixedShape& sizes) const {
    Coordinates shares(starts.size());
    int64_t span = 1;
    for (size_t i = 0; i < starts.size(); ++i) {
      for (const Index::Term& term : starts[i].terms()) {
        if (fixed(term.factor) > 0 && follows_program(Index::of(term))) shares[i] = shares[i] + Index::of(term);
      }
      span = std::max(span, (starts[i] - shares[i]).range().high + std::max<int64_t>(sizes[i], 1));
    }
    int64_t block = 0;
    for (const Index::Term& term : shares[0].terms()) block = std::gcd(block, fixed(term.factor));
    const bool moves = span <= block && std::count(shares.begin(), shares.end(), shares[0]) == std::ssize(shares);
    if (moves) {
      for (Index& start : starts) start = start - shares[0];
      if (axis.tile_axis < 0 && span == 1) block = 0;
    } else {
      block = shares[0].is_constant() ? std::max(axis.extent, span) : axis.extent;
    }
    view.block.push_back(block);
    view.index.push_back(moves ? sources_.expanded(shares[0] / std::max<int64_t>(block, 1), true) : Index());
  }

  std::optional<BlockView> view_of(size_t buffer, const FixedShape& shape) {
    std::vector<Footing> footings;
    for (const Statement* access : sources_.accesses) {
      if (buffer_of(*access) != static_cast<int>(buffer)) continue;
      const std::optional<Footing> footing = footing_of(*access);
      if (!footing || (!footings.empty() && footing->strides != footings[0].strides)) return {};
      footings.push_back(*footing);
    }
    if (footings.empty()) return {};
    const std::vector<ViewAxis> axes = axes_for(shape, footings[0].strides);
    std::vector<int> order;
    for (const ViewAxis& axis : axes) {
      if (axis.tile_axis >= 0) order.push_back(axis.tile_axis);
    }
    const bool is_transposed = !std::is_sorted(order.begin(), order.end());
    if (axes.empty() || (is_transposed && order.size() > 2)) return {};

    std::vector<Coordinates> starts(axes.size());
    for (const Footing& footing : footings) {
      const std::optional<Coordinates> origin = origin_on(axes, footing);
      // Triton cannot see through a transposed mask that neighbouring elements load together.
      if (!origin || (is_transposed && mask_of(*footing.statement))) return {};
      for (size_t i = 0; i < axes.size(); ++i) starts[i].push_back((*origin)[i]);
    }
    BlockView view;
    for (size_t i = 0; i < axes.size(); ++i) {
      FixedShape sizes;
      for (const Footing& it : footings) sizes.push_back(axes[i].tile_axis >= 0 ? it.shape[axes[i].tile_axis] : 0);
      view.shape.push_back(axes[i].extent);
      place_block(view, axes[i], starts[i], sizes);
      for (size_t j = 0; j < footings.size(); ++j) {
        Slices& slices = found_.of_access[footings[j].statement];
        slices.is_transposed = is_transposed;
        if (view.block[i] == 0) continue;
        slices.starts.push_back(starts[i][j]);
        slices.sizes.push_back(sizes[j]);
        slices.block.push_back(view.block[i]);
      }
    }
    return view;
  }

  const Sources& sources_;
  const tile::Program& program_;
  BlockViews found_;
};

}  // namespace

BlockViews find_block_views(const tile::Program& program) { return Finder(Sources(program)).find(); }

std::optional<Box> find_box(const Sources& sources, const tile::Statement& access) {
  const Finder finder(sources);
  const FixedShape shape = fixed(sources.program.buffers[buffer_of(access)].shape);
  const std::optional<Box> box = finder.box_of(access, shape);
  return box ? box : finder.box_of(access, {element_count(shape)});
}

}  // namespace kw
