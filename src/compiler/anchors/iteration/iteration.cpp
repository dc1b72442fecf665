// A loop that carries tensors, such as a chunked scan, as one kernel. The states' leading axes are a batch, which the
// grid takes, and so may the last axis if nothing mixes its columns. What is left of each state stays in registers.
//
// Nothing is known of the body beforehand. Each next state is asked for at the coordinates that the program holds of
// it, and the question is followed back. The layout fits if that asks for no other part of a state.

#include "compiler/anchors/iteration/iteration.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "compiler/anchors/contraction/contraction_cost.h"
#include "compiler/anchors/contraction/dot_loop.h"
#include "compiler/anchors/kinds.h"
#include "compiler/ir/value.h"
#include "compiler/tile/evaluator.h"

namespace kw {

namespace {

constexpr int64_t kLargestTile = 16384;
constexpr double kStepSeconds = 0.6e-6;
/// What a step loses where its sums pass between warps. Dots hide that.
constexpr double kExchangeSeconds = 0.6e-6;
constexpr double kElementSeconds = 0.2e-9;

struct Layout {
  int batch_axes = 0;
  int64_t columns = 0;  ///< that a program takes of the states' last axis, or 0 for all
  int warps = 4;
};

/// The body does something that the layout cannot follow.
struct Misfit {};

void require(bool fits) {
  if (!fits) throw Misfit{};
}

/// Tiles have two axes. A state's last axis lies along the second.
class IterationWriter {
 public:
  IterationWriter(const Graph& graph, NodeId id, const Layout& layout, const Names& names)
      : graph_(graph),
        id_(id),
        how_(*graph[id].as<Iterate>()),
        body_(*how_.body),
        layout_(layout),
        names_(names),
        first_(graph[graph[id].operands[0]].shape) {}

  tile::Program write() && {
    batch_shape_.assign(first_.begin(), first_.begin() + layout_.batch_axes);
    const Extent blocks = layout_.columns > 0 ? tiles_in(first_.back(), layout_.columns) : 1;
    const Index program = b_.program_id(element_count(batch_shape_) * blocks);
    batch_ = unflatten(b_.named(program / blocks, "batch"), batch_shape_);
    if (layout_.columns > 0)
      column_ = b_.named(program % blocks * layout_.columns + lanes(layout_.columns, 1), "column");

    std::vector<tile::Value> firsts;
    for (int i = 0; i < how_.states; ++i) {
      const Shape& shape = graph_[operand(i)].shape;
      firsts.push_back(whole_tile(load(operand(i), held(shape), {}), shape, graph_[operand(i)].dtype));
    }
    step_ = b_.open_loop(b_.number(how_.steps), how_.steps, "step", {});
    for (const tile::Value first : firsts) states_.push_back(b_.carry(first, "state"));
    for (const NodeId tensor : tensors_of(graph_, id_)) {
      const int position = graph_[tensor].as<Part>()->position;
      if (position < how_.states) continue;
      const NodeId output = body_.outputs[position];
      store(tensor, {step_}, body_[output].shape, value(output, held(body_[output].shape)));
    }
    for (int i = 0; i < how_.states; ++i) {
      const Node& next = body_[body_.outputs[i]];
      b_.set_next(states_[i], whole_tile(value(body_.outputs[i], held(next.shape)), next.shape, next.dtype));
    }
    const std::vector<tile::Value> lasts = b_.close_loop();
    for (const NodeId tensor : tensors_of(graph_, id_)) {
      const int position = graph_[tensor].as<Part>()->position;
      if (position < how_.states) store(tensor, {}, graph_[tensor].shape, lasts[position]);
    }
    tile::Program written = std::move(b_).finish();
    written.warps = layout_.warps;
    written.stages = 2;
    tile::verify(written);
    return written;
  }

 private:
  NodeId operand(int position) const { return graph_[id_].operands[position]; }

  int buffer(NodeId tensor) {
    const auto [entry, is_new] = buffers_.try_emplace(tensor);
    if (is_new) entry->second = b_.buffer({names_.tensors[tensor], graph_[tensor].shape, graph_[tensor].dtype});
    return entry->second;
  }

  Index lanes(Extent extent, int axis) {
    require(is_at_most(extent, kLargestTile) && !is_run_time(extent));
    return b_.lanes(round_up_to_power_of_two(fixed(extent)), axis, 2, axis == 0 ? "row_lane" : "column_lane");
  }

  /// The coordinates that this program has of a state or an output.
  Coordinates held(const Shape& shape) {
    require(shape.size() >= batch_shape_.size() && std::equal(batch_shape_.begin(), batch_shape_.end(), shape.begin()));
    Coordinates at = batch_;
    at.resize(shape.size());
    int free = 1;
    for (size_t axis = shape.size(); axis-- > batch_.size();) {
      if (shape[axis] == 1) continue;
      const bool is_column = free == 1 && layout_.columns > 0;
      require(free >= 0 && (!is_column || shape[axis] == first_.back()));
      at[axis] = is_column ? column_ : lanes(shape[axis], free);
      --free;
    }
    require(free < 1 || layout_.columns == 0);
    return at;
  }

  FixedShape tile_of(const Coordinates& at) const {
    FixedShape shape{1, 1};
    for (const int variable : variables_of(at)) {
      const FixedShape& own = b_[variable].shape;
      for (size_t axis = 0; axis < own.size(); ++axis) shape[axis] = std::max(shape[axis], own[axis]);
    }
    require(element_count(shape) <= kLargestTile);
    return shape;
  }

  tile::Value whole_tile(tile::Value value, const Shape& shape, DType dtype) {
    return b_.broadcast(b_.cast(value, compute_type(dtype)), tile_of(held(shape)));
  }

  static std::vector<Bound> inside(const Coordinates& at, const Shape& shape) {
    std::vector<Bound> bounds;
    for (size_t axis = 0; axis < at.size(); ++axis) bounds.push_back({at[axis], shape[axis]});
    return bounds;
  }

  tile::Value load(NodeId tensor, const Coordinates& at, const Coordinates& leading) {
    Coordinates all = leading;
    all.insert(all.end(), at.begin(), at.end());
    return b_.name(b_.load(buffer(tensor), all, inside(all, graph_[tensor].shape)), names_.tensors[tensor]);
  }

  void store(NodeId tensor, Coordinates at, const Shape& shape, tile::Value value) {
    for (const Index& coordinate : held(shape)) at.push_back(coordinate);
    b_.store(buffer(tensor), at, inside(at, graph_[tensor].shape), value);
  }

  tile::Value value(NodeId id, const Coordinates& at) {
    const auto key = std::make_pair(id, at);
    if (const auto known = values_.find(key); known != values_.end()) return known->second;
    return values_[key] = computed(body_[id], at);
  }

  tile::Value read(NodeId id, const Access& access, const Scalar& fill) {
    const tile::Value inner = value(id, access.coordinates);
    return b_.masked(b_.holds(access.bounds), inner, fill);
  }

  tile::Value computed(const Node& node, const Coordinates& at) {
    if (const auto* input = node.as<Input>()) return given(input->position, node, at);
    if (const auto* fill = node.as<Fill>()) return b_.constant(fill->value, compute_type(node.dtype));
    if (const auto* iota = node.as<Iota>()) return b_.cast(b_.affine(iota->value.substitute(at)), DType::Int64);
    if (const auto* view = node.as<View>()) return read(node.operands[0], view->access.at(at), view->fill);
    if (const auto* reduce = node.as<Reduce>()) return reduced(node, *reduce, at);
    if (const auto* contract = node.as<Contract>()) return contracted(node, *contract, at);
    require(node.is<Map>() && !checks_index(node));
    const Op op = node.as<Map>()->op;
    std::vector<tile::Value> operands;
    for (const NodeId each : node.operands) operands.push_back(value(each, at));
    if (op == Op::Bitcast) return b_.bitcast(b_.cast(operands[0], body_[node.operands[0]].dtype), node.dtype);
    if (op != Op::Cast) return b_.apply(op, operands);
    const tile::Value result = b_.cast(operands[0], node.dtype);
    const DType from = b_[operands[0]].dtype;
    if (is_float(from) && byte_size(from) == 2 && node.dtype == DType::Float32) narrow_[result] = operands[0];
    return result;
  }

  /// A vector is loaded a step ahead, as the target does by itself only for a dot's operands.
  tile::Value item(NodeId sequence, const Coordinates& at) {
    const FixedShape shape = tile_of(at);
    if (shape[0] > 1 && shape[1] > 1) return load(sequence, at, {step_});
    const tile::Value ahead = load(sequence, at, {step_ + 1});
    const tile::Value current = b_.carry(load(sequence, at, {0}), names_.tensors[sequence]);
    b_.set_next(current, ahead);
    return current;
  }

  tile::Value given(int position, const Node& node, const Coordinates& at) {
    if (position >= how_.states + how_.sequences) return load(operand(position), at, {});
    if (position >= how_.states) return item(operand(position), at);
    Coordinates own = held(node.shape);
    if (at == own) return states_[position];
    require(layout_.columns == 0);
    for (size_t axis = batch_.size(); axis < own.size(); ++axis)
      own[axis] = lanes(node.shape[axis], tile_of({own[axis]})[0] > 1 ? 1 : 0);
    require(at == own);
    return b_.permute(states_[position], {1, 0});
  }

  /// The axis of a tile that `at` leaves free for a sum.
  int free_axis(const Coordinates& at) const {
    const FixedShape used = tile_of(at);
    require(used[0] == 1 || used[1] == 1);
    return used[0] == 1 && (used[1] > 1 || layout_.columns > 0) ? 0 : 1;
  }

  tile::Value folded(Reducer reducer, tile::Value terms, const Bound& summed, int axis, DType dtype) {
    const tile::Value real = b_.masked(b_.holds({summed}), terms, identity_of(reducer, dtype));
    return b_.fold(reducer, b_.broadcast(real, tile_of({summed.value})), axis);
  }

  tile::Value reduced(const Node& node, const Reduce& reduce, Coordinates at) {
    const Shape& shape = body_[node.operands[0]].shape;
    std::vector<int> axes = reduce.axes;
    std::erase_if(axes, [&](int axis) { return shape[axis] == 1; });
    require(!gives_pair(reduce.reducer) && reduce.reducer != Reducer::Product && axes.size() <= 1);
    if (axes.empty()) return value(node.operands[0], at);
    const int axis = free_axis(at);
    at[axes[0]] = lanes(shape[axes[0]], axis);
    tile_of(at);
    return folded(reduce.reducer, value(node.operands[0], at), {at[axes[0]], shape[axes[0]]}, axis, node.dtype);
  }

  tile::Value contracted(const Node& node, const Contract& how, const Coordinates& at) {
    require(how.summed.size() == 1);
    const auto access = [&](size_t side, const Index& summed) {
      Coordinates point = at;
      point.push_back(summed);
      return (side == 0 ? how.lhs : how.rhs).at(point);
    };
    const auto factor = [&](size_t side, const Index& summed) {
      tile_of(access(side, summed).coordinates);
      return read(node.operands[side], access(side, summed), 0.0);
    };
    const FixedShape result = tile_of(at);
    if (result[0] == 1 || result[1] == 1) {
      const int axis = free_axis(at);
      const Index summed = lanes(how.summed[0], axis);
      const tile::Value terms = b_.apply(Op::Mul, {factor(0, summed), factor(1, summed)});
      return folded(Reducer::Sum, terms, {summed, how.summed[0]}, axis, node.dtype);
    }
    const size_t rows = tile_of(access(0, 0).coordinates)[0] > 1 ? 0 : 1;
    const int64_t depth = tile_of({lanes(how.summed[0], 0)})[0];
    require(tile_of(access(rows, 0).coordinates)[1] == 1 && tile_of(access(1 - rows, 0).coordinates)[0] == 1);
    require(std::min({result[0], result[1], depth}) >= kSmallestDot && node.dtype == DType::Float32);
    std::array factors{factor(rows, lanes(depth, 1)), factor(1 - rows, lanes(depth, 0))};
    DType dtype = body_[node.operands[0]].dtype;
    // Products of half-precision values are exact, however wide the tensors that hold them.
    if (narrow_.contains(factors[0]) && narrow_.contains(factors[1]) &&
        b_[narrow_[factors[0]]].dtype == b_[narrow_[factors[1]]].dtype) {
      factors = {narrow_[factors[0]], narrow_[factors[1]]};
      dtype = b_[factors[0]].dtype;
    }
    for (const int side : {0, 1}) {
      tile::Value& each = factors.at(side);
      each = b_.masked(b_.holds({{lanes(depth, 1 - side), how.summed[0]}}), each, 0.0);
      each = b_.broadcast(dot_operand(b_, each, dtype, how.precision),
                          side == 0 ? FixedShape{result[0], depth} : FixedShape{depth, result[1]});
    }
    return b_.name(b_.dot(factors[0], factors[1], std::nullopt, how.precision), "product");
  }

  const Graph& graph_;
  NodeId id_;
  const Iterate& how_;
  const Graph& body_;
  const Layout& layout_;
  const Names& names_;
  const Shape& first_;
  tile::Builder b_;
  Shape batch_shape_;
  Coordinates batch_;
  Index column_;
  Index step_;
  std::vector<tile::Value> states_;
  std::map<NodeId, int> buffers_;
  std::map<std::pair<NodeId, Coordinates>, tile::Value> values_;
  std::map<tile::Value, tile::Value> narrow_;  ///< by float32 value, the half-precision one that it was cast from
};

bool fits(const Graph& graph, NodeId id, const Layout& layout) {
  const Names names{std::vector<std::string>(graph.size(), "tensor"), {}};
  try {
    IterationWriter(graph, id, layout, names).write();
    return true;
  } catch (const Misfit&) {
    return false;
  }
}

struct Estimate {
  Layout layout;
  double seconds = 0;
};

/// The quickest first.
std::vector<Estimate> layouts_for(const Graph& graph, NodeId id, int64_t cores) {
  const Iterate& how = *graph[id].as<Iterate>();
  const FixedShape state = typical(graph[graph[id].operands[0]].shape);
  const auto rank = static_cast<int>(state.size());
  const bool has_dots = std::ranges::any_of(how.body->nodes, [](const Node& node) { return node.is<Contract>(); });
  std::vector<Estimate> found;
  for (int batch_axes = std::max(rank - 1, 0); batch_axes >= 0 && found.empty(); --batch_axes) {
    const int64_t batch = element_count(std::span(state).first(batch_axes));
    for (const int64_t columns : {0, 256, 64, 32, 16, 8}) {
      if (columns > 0 && (rank == 0 || columns >= state.back())) continue;
      const int64_t programs = batch * (columns > 0 ? ceil_div(state.back(), columns) : 1);
      const int64_t elements = round_up_to_power_of_two(ceil_div(element_count(state), programs));
      const int warps = static_cast<int>(std::clamp<int64_t>(elements / 1024, has_dots && elements >= 1024 ? 4 : 1, 8));
      if (!fits(graph, id, {batch_axes, columns, warps})) continue;
      const double step = kStepSeconds + (warps > 1 && !has_dots ? kExchangeSeconds : 0) +
                          kElementSeconds * static_cast<double>(elements * ceil_div(programs, cores));
      found.push_back({{batch_axes, columns, warps}, step * static_cast<double>(how.steps)});
      found.push_back({{batch_axes, columns, 2 * warps}, 1.1 * step * static_cast<double>(how.steps)});
    }
  }
  std::ranges::stable_sort(found, {}, &Estimate::seconds);
  return found;
}

std::vector<WholeProgram> programs(const Graph& graph, const Kernel& kernel, const Chip& chip) {
  std::vector<WholeProgram> all;
  for (const Estimate& each : layouts_for(graph, kernel.root, chip.cores)) {
    const std::string columns = each.layout.columns > 0 ? std::to_string(each.layout.columns) : "all";
    all.push_back({fmt::format("columns={} warps={}", columns, each.layout.warps), each.seconds,
                   [&graph, root = kernel.root, layout = each.layout](const Names& names) {
                     return IterationWriter(graph, root, layout, names).write();
                   }});
  }
  return all;
}

}  // namespace

bool fits_one_kernel(const Graph& graph, NodeId iteration) { return !layouts_for(graph, iteration, 1).empty(); }

const KernelKind kIterationKind{
    .matches = [](const Graph& graph, const Space& space) { return !computed<Iterate>(graph, space).empty(); },
    .refusal = [](const Graph&, const Kernel&, const Space&, NodeId,
                  const TargetMachine&) { return Refusal("nothing shares a loop's kernel"); },
    .whole_programs = programs};

}  // namespace kw
