#include "compiler/targets/cuda/hopper.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "compiler/anchors/contraction/pack.h"
#include "compiler/anchors/contraction/sides.h"
#include "compiler/fuse/kernel.h"

namespace kw {

namespace {

constexpr int64_t kLargestIndex = int64_t{1} << 30;
constexpr int64_t kMostChannels = 512;
constexpr int64_t kSector = 32;
constexpr int64_t kNarrowestStrip = 24;

bool is_affine(const Index& index) {
  return std::none_of(index.terms().begin(), index.terms().end(), [](const Index::Term& it) { return it.dividend; });
}

std::vector<int> axes_on(const Sides& sides, Side side, const Index& ordered_by) {
  std::vector<int> axes;
  for (size_t axis = 0; axis < sides.of_axis.size(); ++axis) {
    if (sides.of_axis[axis] == side) axes.push_back(static_cast<int>(axis));
  }
  std::stable_sort(axes.begin(), axes.end(),
                   [&](int a, int b) { return fixed(ordered_by.factor_of(a)) > fixed(ordered_by.factor_of(b)); });
  return axes;
}

/// How far `offset` moves for each position of `axes` in row-major order; 0 if not always equally far, or backwards.
int64_t stride_along(const Space& space, const Index& offset, const std::vector<int>& axes, int64_t if_none) {
  for (size_t i = 1; i < axes.size(); ++i) {
    if (offset.factor_of(axes[i - 1]) != offset.factor_of(axes[i]) * space.axes[axes[i]].extent) return 0;
  }
  return axes.empty() ? if_none : std::max<int64_t>(fixed(offset.factor_of(axes.back())), 0);
}

Index offset_of(const Graph& graph, const Instance& load) { return flatten(load.at, graph[load.node].shape); }

/// The axis of results that a coordinate of the input follows, and the tap that slides along it.
std::optional<LineAxis> line_axis(const Space& space, const Sides& sides, const Access& input, size_t position) {
  const Index& coordinate = input.coordinates[position];
  LineAxis line;
  for (const int axis : coordinate.variables()) {
    if (!space.axes[axis].summed && sides.of_axis[axis] != Side::Lhs) return std::nullopt;
    if (std::exchange(space.axes[axis].summed ? line.tap : line.axis, axis) >= 0) return std::nullopt;
  }
  if (line.axis < 0 || fixed(coordinate.factor_of(line.axis)) < 0) return std::nullopt;
  const auto follows = [&](const Index& index) { return index.uses(line.axis) || index.uses(line.tap); };
  const auto is_apart = [&](const Bound& it) { return follows(it.value) && !(it.value - coordinate).is_constant(); };
  if (std::count_if(input.coordinates.begin(), input.coordinates.end(), follows) != 1 ||
      std::any_of(input.bounds.begin(), input.bounds.end(), is_apart)) {
    return std::nullopt;
  }
  line.extent = fixed(space.axes[line.axis].extent);
  line.stride = fixed(coordinate.factor_of(line.axis));
  const int64_t step = fixed(coordinate.factor_of(line.tap));
  if (line.tap < 0 || (line.stride > 1 && step != 1)) return LineAxis{line.axis, -1, line.extent};
  line.shifts = ceil_div(fixed(space.axes[line.tap].extent), line.stride);
  line.spacing = std::abs(step);
  line.is_reversed = step < 0;
  return line;
}

Space space_alone(const Graph& graph, NodeId node) {
  return find_space(graph, node, [](NodeId) { return true; });
}

}  // namespace

std::string cuda_type(DType dtype) {
  constexpr std::array<std::string_view, 11> kNames{"bool",   "u8",   "signed char", "short", "int",   "i64",
                                                    "Float8", "Half", "BFloat16",    "float", "double"};
  return std::string(kNames.at(static_cast<size_t>(dtype)));
}

std::optional<HopperChoice> hopper_choice(const Graph& graph, NodeId contraction, const Chip& chip) {
  Node node = graph[contraction];
  const Sides sides = sides_alone(graph, contraction);
  if (std::min(sides.rows, sides.columns) < 4 || sides.depth < 4 || node.dtype == DType::Float64) return std::nullopt;
  const Space space = space_alone(graph, contraction);
  if (const std::optional<LineLayout> layout = line_layout(graph, space)) {
    const std::vector<LineCut> cuts = line_cuts(graph, space, *layout, chip);
    if (!cuts.empty()) return HopperChoice{Anchor::ConvolutionTemplate, cuts[0].form.seconds};
  }
  Builder builder;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Node& operand = graph[node.operands[i]];
    node.operands[i] = builder.add({Input{static_cast<int>(i)}, {}, operand.shape, operand.dtype});
  }
  const NodeId result = on_hopper(builder, node, Anchor::MatmulTemplate);
  const Graph trial = std::move(builder).finish({result});
  for (NodeId id = 0; id < trial.size(); ++id) {
    if (!trial[id].is<Contract>() || !trial[id].as<Contract>()->is_packed) continue;
    const std::optional<MatmulLayout> layout = matmul_layout(trial, space_alone(trial, id));
    if (!layout) break;
    double packed_bytes = 0;
    for (const NodeId operand : trial[id].operands) {
      if (!trial[operand].is<Input>())
        packed_bytes += 2.0 * fixed(element_count(trial[operand].shape)) * byte_size(trial[operand].dtype);
    }
    const MatmulForm form = matmul_forms(layout->shape, chip.cores)[0];
    return HopperChoice{Anchor::MatmulTemplate, form.seconds + packed_bytes / chip.memory_bytes_per_s,
                        form.blocks * 3 < chip.cores && sides.depth >= 2048};
  }
  return std::nullopt;
}

NodeId on_hopper(Builder& builder, Node contraction, Anchor anchor) {
  const Node exact = contraction;
  std::get<Contract>(contraction.operation).anchor = anchor;
  return anchor == Anchor::MatmulTemplate ? packed_contraction(builder, contraction, exact) : builder.add(contraction);
}

std::vector<RecurrenceForm> recurrence_forms(const Graph& graph, NodeId recurrence, const Chip& chip) {
  constexpr std::array kCells{"kTanh", "kRelu", "kGru", "kLstm"};
  const Node& node = graph[recurrence];
  const Recur& recur = *node.as<Recur>();
  const int64_t units = fixed(graph[node.operands[1]].shape[1]);
  if (node.dtype != DType::Float32 || std::max(fixed(node.shape[1]), fixed(node.shape[2])) >= kLargestIndex / 16)
    return {};
  return recurrence_forms({kCells.at(static_cast<size_t>(recur.cell)), recur.gates(), units,
                           fixed(node.shape[3]) / units, fixed(node.shape[2]), fixed(node.shape[1])},
                          chip.cores);
}

std::optional<MatmulLayout> matmul_layout(const Graph& graph, const Space& space) {
  const Sides sides = find_sides(graph, space).value_or(Sides{});
  MatmulLayout layout{.contractions = computed<Contract>(graph, space)};
  const Instance& first = space[layout.contractions[0]];
  std::vector<std::pair<int, const Instance*>> loads;
  for (const int operand : first.operands) loads.emplace_back(operand, &first);
  if (layout.contractions.size() > 1)
    loads.emplace_back(space[layout.contractions[1]].operands[1], &space[layout.contractions[1]]);
  const auto is_plain = [&](const auto& load) {
    const Instance& instance = space[load.first];
    return instance.is_load && instance.bounds.empty() && is_affine(offset_of(graph, instance));
  };
  if (!space.guards.empty() || !std::all_of(loads.begin(), loads.end(), is_plain)) return std::nullopt;
  layout.row_axes = axes_on(sides, Side::Lhs, offset_of(graph, space[loads[0].first]));
  layout.column_axes = axes_on(sides, Side::Rhs, offset_of(graph, space[loads[1].first]));
  layout.batch_axes = axes_on(sides, Side::Both, offset_of(graph, space[loads[0].first]));
  for (const auto& [load, contraction] : loads) {
    const Index offset = offset_of(graph, space[load]);
    const int64_t aligned = 16 / byte_size(graph[space[load].node].dtype);
    const Matrices matrices{
        space[load].node, offset.constant(),
        stride_along(space, offset, layout.operands.empty() ? layout.row_axes : layout.column_axes, aligned),
        stride_along(space, offset, layout.batch_axes, aligned)};
    if (stride_along(space, offset, contraction->own_axes, 0) != 1 || matrices.row_stride == 0 ||
        matrices.batch_stride == 0 || (matrices.start | matrices.row_stride | matrices.batch_stride) % aligned != 0) {
      return std::nullopt;
    }
    layout.operands.push_back(matrices);
  }
  layout.shape = {cuda_type(graph[layout.operands[0].tensor].dtype),
                  layout.contractions.size() > 1,
                  sides.batch,
                  sides.rows,
                  sides.columns,
                  sides.depth};
  const int64_t tiles = sides.batch * ceil_div(sides.rows, 128) * ceil_div(sides.columns, 16);
  return std::max({sides.rows, sides.columns, sides.depth, tiles}) < kLargestIndex ? std::optional(layout)
                                                                                   : std::nullopt;
}

std::optional<LineLayout> line_layout(const Graph& graph, const Space& space) {
  const Sides sides = find_sides(graph, space).value_or(Sides{});
  const Instance& instance = space[sides.instance];
  const Node& node = graph[instance.node];
  const Contract& how = *node.as<Contract>();
  const DType dtype = graph[node.operands[0]].dtype;
  if (byte_size(dtype) == 1 || (dtype == DType::Float32 && how.precision > Precision::Tf32)) return std::nullopt;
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
  return fixed(element_count(layout.channel_extents)) <= kMostChannels ? std::optional(layout) : std::nullopt;
}

std::vector<LineCut> line_cuts(const Graph& graph, const Space& space, const LineLayout& layout, const Chip& chip) {
  const Node& node = graph[space[layout.contraction].node];
  const DType dtype = graph[node.operands[0]].dtype;
  LineShape shape{cuda_type(dtype), is_full_float32(graph, node)};
  shape.channels = fixed(element_count(layout.channel_extents));
  for (size_t id = layout.contraction; id < space.instances.size(); ++id) {
    const Map* map = graph[space.instances[id].node].as<Map>();
    if (map != nullptr && space.instances[id].is_computed()) shape.instructions += instruction_count(map->op);
  }
  const LineAxis& across = layout.across;
  const LineAxis& down = layout.down;
  const int64_t columns = fixed(space.points(layout.column_axes));
  // Where the rows of results start on sectors of memory, strips and units can do so too.
  const Index stored = flatten(space[layout.contraction].at, node.shape);
  const int64_t step = std::max<int64_t>(fixed(stored.factor_of(across.axis)), 1);
  const int64_t grain = kSector / std::gcd(kSector, step * byte_size(dtype));
  const bool is_aligned = std::all_of(stored.terms().begin(), stored.terms().end(), [&](const Index::Term& term) {
    return fixed(term.factor) <= step || fixed(term.factor) * byte_size(dtype) % kSector == 0;
  });
  const auto rounded = [&](int64_t length) { return is_aligned ? ceil_div(length, grain) * grain : length; };
  std::set<int64_t> strips{across.extent};
  for (int64_t count = 2; down.axis >= 0 && across.extent / count >= kNarrowestStrip; count += 1 + count / 4)
    strips.insert(std::min(rounded(ceil_div(across.extent, count)), across.extent));
  std::set<int> widths;
  for (const int widest : {128, 64, 32, 16})
    widths.insert(static_cast<int>(ceil_div(columns, ceil_div(columns, widest) * 8) * 8));

  std::vector<LineCut> cuts;
  for (const int64_t strip : strips) {
    const int64_t pitch = rounded(strip + across.reach());
    shape.ragged_ends = is_aligned ? 0 : (0.75 + (strip < across.extent ? 64.0 / pitch : 0)) / step;
    shape.positions = fixed(space.points(layout.outer_axes)) * (down.extent + down.reach()) * pitch;
    shape.reaches.clear();
    for (int64_t tap = 0; tap < down.shifts * across.shifts; ++tap)
      shape.reaches.push_back(tap / across.shifts * down.spacing * pitch + tap % across.shifts * across.spacing);
    for (const int width : widths) {
      shape.columns = width;
      shape.input_share = 1.0 / ceil_div(columns, width);
      shape.variants =
          ceil_div(across.extent, strip) * ceil_div(columns, width) * fixed(space.points(layout.group_axes));
      if (std::max(shape.positions, shape.variants) >= kLargestIndex) continue;
      for (LineForm& form : line_forms(shape, chip.cores)) cuts.push_back({strip, pitch, shape, std::move(form)});
    }
  }
  std::stable_sort(cuts.begin(), cuts.end(),
                   [](const LineCut& a, const LineCut& b) { return a.form.seconds < b.form.seconds; });
  return cuts;
}

}  // namespace kw
