#include "compiler/targets/cuda/sm90/line_layout.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "compiler/targets/cuda/cuda_ops.h"
#include "compiler/targets/cuda/cuda_problem.h"

namespace kw::sm90 {

namespace {

constexpr int64_t kMostChannels = 512;
constexpr int64_t kSector = 32;
constexpr int64_t kNarrowestStrip = 24;
/// A row of a run-time length is cut into strips of about this many results.
constexpr int64_t kRunTimeStrip = 512;
constexpr int64_t kWidestSpan = 64;
/// Along images, a warp's shuffles must be shared by several columns to cost less than reading the results again.
constexpr int64_t kNarrowestImageSpan = 8;
constexpr int64_t kWidestImageSpan = 16;
constexpr int64_t kWarp = 32;

/// The axis of results that a coordinate of the input follows, and the tap that slides along it.
std::optional<LineAxis> line_axis(const Space& space, const Sides& sides, const Access& input, size_t position) {
  const Index& coordinate = input.coordinates[position];
  LineAxis line;
  for (const int axis : coordinate.variables()) {
    if (!space.axes[axis].summed && sides.of_axis[axis] != Side::Lhs) return std::nullopt;
    if (std::exchange(space.axes[axis].summed ? line.tap : line.axis, axis) >= 0) return std::nullopt;
  }
  const auto is_scaled = [](const Index::Term& it) { return it.variable >= 0 && is_run_time(it.factor); };
  if (line.axis < 0 || std::ranges::any_of(coordinate.terms(), is_scaled) || fixed(coordinate.factor_of(line.axis)) < 0)
    return std::nullopt;
  const auto follows = [&](const Index& index) { return index.uses(line.axis) || index.uses(line.tap); };
  const auto is_apart = [&](const Bound& it) { return follows(it.value) && !(it.value - coordinate).is_constant(); };
  if (std::count_if(input.coordinates.begin(), input.coordinates.end(), follows) != 1 ||
      std::any_of(input.bounds.begin(), input.bounds.end(), is_apart)) {
    return std::nullopt;
  }
  line.extent = space.axes[line.axis].extent;
  line.stride = fixed(coordinate.factor_of(line.axis));
  const int64_t step = fixed(coordinate.factor_of(line.tap));
  if (line.tap < 0 || (line.stride > 1 && step != 1)) return LineAxis{line.axis, -1, line.extent};
  line.shifts = ceil_div(fixed(space.axes[line.tap].extent), line.stride);
  line.spacing = std::abs(step);
  line.is_reversed = step < 0;
  return line;
}

/// Moves the axes that are reduced to the end, and gives them.
std::vector<int> moved_last(std::vector<int>& axes, const std::vector<int>& reduced) {
  const auto is_kept = [&](int axis) { return std::ranges::count(reduced, axis) == 0; };
  return {std::stable_partition(axes.begin(), axes.end(), is_kept), axes.end()};
}

/// Whether a thread can hold what is reduced, or a warp a part of it.
bool place_reductions(const Graph& graph, const Space& space, LineLayout& layout) {
  const std::optional<std::vector<int>> reduced = reduced_axes(graph, space);
  if (!reduced || reduced->empty()) return reduced.has_value();
  layout.reduced_columns = moved_last(layout.column_axes, *reduced);
  const int64_t length = fixed(space.points(layout.reduced_columns));
  if (layout.reduced_columns.size() == reduced->size()) {
    const bool is_all = layout.reduced_columns == layout.column_axes;
    layout.span = static_cast<int>(is_all ? ceil_div(length, 8) * 8 : length);
    return length <= kWidestSpan && std::has_single_bit(static_cast<uint64_t>(is_all ? 1 : length));
  }
  layout.reduces_images = true;
  layout.reduced_outer_axes = moved_last(layout.outer_axes, *reduced);
  layout.span = static_cast<int>(std::gcd(length, kWidestImageSpan));
  std::vector<int> covered = layout.reduced_columns;
  covered.insert(covered.end(), layout.reduced_outer_axes.begin(), layout.reduced_outer_axes.end());
  for (const LineAxis& line : {layout.down, layout.across}) {
    if (line.axis >= 0) covered.push_back(line.axis);
  }
  return may_reduce_in_parts(graph, space) && layout.span >= kNarrowestImageSpan &&
         std::ranges::is_permutation(covered, *reduced);
}

/// The results in each strip that is worth trying, which are a multiple of `grain` unless they are the whole row.
std::set<int64_t> strips_of(const LineLayout& layout, int64_t grain) {
  const int64_t extent = typical(layout.across.extent);
  const auto strip = [&](int64_t count) { return ceil_div(extent, count * grain) * grain; };
  std::set<int64_t> strips{
      is_run_time(layout.across.extent) ? std::max(strip(ceil_div(extent, kRunTimeStrip)), kNarrowestStrip) : extent};
  for (int64_t count = 2; layout.down.axis >= 0 && extent / count >= kNarrowestStrip; count += 1 + count / 4)
    strips.insert(std::min(strip(count), extent));
  return strips;
}

LineCut cut_of(const Space& space, const LineLayout& layout, int64_t strip, int64_t grain) {
  LineCut cut{strip, ceil_div(strip + layout.across.reach(), grain) * grain};
  const Extent strips = tiles_in(layout.across.extent, strip);
  cut.strip_variants = is_run_time(strips) ? 1 : fixed(strips);
  cut.strips_in_line = strips / cut.strip_variants;
  cut.height = plus(layout.down.extent, layout.down.reach());
  const Extent together = space.points(layout.reduced_outer_axes);
  cut.image_positions = together * cut.strips_in_line * cut.height * cut.pitch;
  if (layout.reduces_images) cut.image_positions = tiles_in(cut.image_positions, kWarp) * kWarp;
  cut.positions = space.points(layout.outer_axes) / together * cut.image_positions;
  return cut;
}

}  // namespace

std::optional<LineLayout> line_layout(const Graph& graph, const Space& space) {
  const Sides sides = find_sides(graph, space).value_or(Sides{});
  const Instance& instance = space[sides.instance];
  const Node& node = graph[instance.node];
  const Contract& how = *node.as<Contract>();
  const DType dtype = graph[node.operands[0]].dtype;
  if (byte_size(dtype) == 1 || (dtype == DType::Float32 && how.precision > Precision::Tf32)) return std::nullopt;
  if (is_run_time(element_count(how.summed))) return std::nullopt;
  Coordinates point = instance.at;
  auto summed = instance.own_axes.begin();
  for (const int64_t extent : fixed(how.summed))
    point.push_back(extent > 1 ? Index::variable(*summed++, extent) : Index());
  LineLayout layout{sides.instance, how.lhs.at(point), how.rhs.at(point)};
  const Coordinates& at = layout.input.coordinates;
  if (at.size() < 3 || !std::all_of(at.begin(), at.end(), is_affine)) return std::nullopt;
  const std::optional<LineAxis> across = line_axis(space, sides, layout.input, at.size() - 1);
  if (!across) return std::nullopt;
  layout.across = *across;
  if (const auto down = line_axis(space, sides, layout.input, at.size() - 2); down && down->shifts > 1)
    layout.down = *down;

  const Index stored = flatten(instance.at, node.shape);
  layout.outer_axes = axes_on(sides, Side::Lhs, stored);
  std::erase_if(layout.outer_axes, [&](int axis) { return axis == layout.across.axis || axis == layout.down.axis; });
  layout.group_axes = axes_on(sides, Side::Both, stored);
  layout.column_axes = axes_on(sides, Side::Rhs, stored);
  // Zero weights stand for the taps that a stride's last shift lacks. They would spread an infinity, which only a
  // float32 source is guarded against.
  for (const int axis : instance.own_axes) {
    int64_t extent = fixed(space.axes[axis].extent);
    for (const LineAxis& line : {layout.down, layout.across}) {
      if (axis != line.tap) continue;
      if (line.shifts > 1 && extent % line.stride != 0 && dtype != DType::Float32) return std::nullopt;
      extent = std::min(extent, line.stride);
    }
    layout.channel_axes.push_back(axis);
    layout.channel_extents.push_back(extent);
  }
  const bool fits = fixed(element_count(layout.channel_extents)) <= kMostChannels &&
                    !is_run_time(space.points(layout.group_axes) * space.points(layout.column_axes)) &&
                    place_reductions(graph, space, layout);
  return fits ? std::optional(layout) : std::nullopt;
}

std::vector<LineCut> line_cuts(const Graph& graph, const Space& space, const LineLayout& layout, const Chip& chip) {
  const Node& node = graph[space[layout.contraction].node];
  const DType dtype = graph[node.operands[0]].dtype;
  const LineAxis& across = layout.across;
  const LineAxis& down = layout.down;
  const int64_t columns = fixed(space.points(layout.column_axes));
  // Where the rows of results start on sectors of memory, strips and units can do so too.
  const Index stored = flatten(space[layout.contraction].at, node.shape);
  const int64_t step = std::max<int64_t>(typical(stored.factor_of(across.axis)), 1);
  const bool starts_on_sectors = std::ranges::all_of(stored.terms(), [&](const Index::Term& term) {
    return typical(term.factor) <= step || typical(term.factor) * byte_size(dtype) % kSector == 0;
  });
  const int64_t grain = starts_on_sectors ? kSector / std::gcd(kSector, step * byte_size(dtype)) : 1;
  const int64_t unit = std::max(layout.span, 8);
  std::set<int> widths;
  for (const int widest : {128, 64, 32, 16})
    widths.insert(static_cast<int>(ceil_div(columns, ceil_div(columns, widest) * unit) * unit));

  std::vector<LineCut> cuts;
  for (const int64_t strip : strips_of(layout, grain)) {
    LineCut cut = cut_of(space, layout, strip, grain);
    LineShape& shape = cut.shape = {cuda_type(dtype), is_full_float32(graph, node), typical(cut.positions)};
    shape.may_grow = is_run_time(cut.positions);
    shape.channels = fixed(element_count(layout.channel_extents));
    shape.instructions = finishing_instructions(graph, space);
    shape.span = layout.span;
    const double ends = 0.75 + (strip < typical(across.extent) ? 64.0 / static_cast<double>(cut.pitch) : 0);
    shape.ragged_ends = starts_on_sectors ? 0 : ends / static_cast<double>(step);
    for (int64_t tap = 0; tap < down.shifts * across.shifts; ++tap)
      shape.reaches.push_back(tap / across.shifts * down.spacing * cut.pitch + tap % across.shifts * across.spacing);
    for (const int width : widths) {
      shape.columns = width;
      shape.input_share = 1.0 / static_cast<double>(ceil_div(columns, width));
      shape.variants = cut.strip_variants * ceil_div(columns, width) * fixed(space.points(layout.group_axes));
      if (std::max(shape.positions, shape.variants) >= kLargestIndex) continue;
      for (LineForm& form : line_forms(shape, chip.cores)) cuts.emplace_back(cut).form = std::move(form);
    }
  }
  std::ranges::stable_sort(cuts, {}, [](const LineCut& cut) { return cut.form.seconds; });
  return cuts;
}

}  // namespace kw::sm90
