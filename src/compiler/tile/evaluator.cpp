#include "compiler/tile/evaluator.h"

#include <algorithm>

#include "compiler/space/gathered.h"
#include "compiler/tile/box_access.h"

namespace kw {

namespace {

/// Where each few lanes in a row read one integer, as they do of packed weights, it is loaded once and then repeated.
/// Triton would load it for each lane, and never as a vector.
std::optional<tile::Value> load_shared_by_lanes(tile::Builder& builder, int buffer, const Index& offset,
                                                const Shape& shape, const std::vector<Bound>& bounds, Scalar fill) {
  for (const Index::Term& term : offset.terms()) {
    const int lanes = term.kind == Index::Kind::Quotient ? term.dividend->as_variable() : -1;
    if (lanes < 0 || !builder.is_lanes(lanes) || term.factor != 1 || is_run_time(term.size)) continue;
    const FixedShape along = builder[lanes].shape;
    const auto axis = static_cast<int>(std::ranges::max_element(along) - along.begin());
    const auto is_cut = [&](const Bound& bound) { return bound.value.uses(lanes) && !bound.always_holds(); };
    const Index rest = offset - Index::of(term);
    const int64_t repeats = fixed(term.size);
    if (along[axis] % repeats != 0 || rest.uses(lanes) || std::ranges::any_of(bounds, is_cut)) continue;
    const Index fewer = builder.lanes(along[axis] / repeats, axis, static_cast<int>(along.size()), "packed_lane");
    const tile::Value loaded =
        builder.name(builder.load(buffer, unflatten(rest + fewer, shape), bounds, fill), "packed");
    FixedShape whole = builder[loaded].shape;
    FixedShape apart = whole;
    apart.insert(apart.begin() + axis + 1, 1);
    const tile::Value single = builder.reshape(loaded, apart);
    apart[axis + 1] = repeats;
    whole[axis] *= repeats;
    return builder.reshape(builder.broadcast(single, apart), whole);
  }
  return std::nullopt;
}

}  // namespace

Evaluator::Evaluator(tile::Builder& builder, Buffers& buffers, const Graph& graph, const Kernel& kernel,
                     const Space& space, const Names& names, std::function<State(Frame&, int)> anchor)
    : b_(builder),
      buffers_(buffers),
      graph_(graph),
      kernel_(kernel),
      space_(space),
      names_(names),
      anchor_(std::move(anchor)) {}

void Evaluator::store_root(const Frame& frame, const State& state) {
  store(kernel_.root, state, frame.at(space_.root_at), frame.real(variables_of(space_.root_at)));
}

std::vector<tile::Buffer> Evaluator::store_partials(const Frame& frame, const State& state, const Index& part,
                                                    Extent parts, std::vector<Bound> bounds) {
  for (Bound& bound : frame.real(variables_of(space_.root_at))) bounds.push_back(std::move(bound));
  Coordinates at = frame.at(space_.root_at);
  at.insert(at.begin(), part);
  Shape shape = graph_[kernel_.root].shape;
  shape.insert(shape.begin(), parts);
  const Reduce* reduce = graph_[space_[space_.root].node].as<Reduce>();
  const std::vector<std::string> names =
      reduce != nullptr ? Accumulator(b_, reduce->reducer).names() : std::vector<std::string>{"peak", "total", "acc"};
  std::vector<tile::Buffer> partials;
  for (size_t i = 0; i < state.size(); ++i) {
    partials.push_back({"partial_" + names[i], shape, b_[state[i]].dtype});
    store_in(b_.buffer(partials.back()), shape, at, bounds, state[i]);
  }
  return partials;
}

int Evaluator::buffer(NodeId tensor) {
  const auto [entry, is_new] = buffers_.try_emplace(tensor);
  if (is_new) entry->second = b_.buffer({names_.tensors[tensor], graph_[tensor].shape, graph_[tensor].dtype});
  return entry->second;
}

void Evaluator::store_in(int target, const Shape& shape, const Coordinates& at, const std::vector<Bound>& bounds,
                         tile::Value value) {
  moves_boxes ? store_box(b_, target, shape, at, bounds, value) : b_.store(target, at, bounds, value);
}

void Evaluator::store(NodeId node, const State& state, const Coordinates& at, const std::vector<Bound>& bounds) {
  for (const NodeId tensor : tensors_of(graph_, node)) {
    const Part* part = graph_[tensor].as<Part>();
    const Destination to = destination_of(graph_, tensor, at);
    store_in(buffer(to.tensor), graph_[to.tensor].shape, to.at, bounds, state[part != nullptr ? part->position : 0]);
  }
}

State Evaluator::evaluate(Frame& frame, int id) {
  if (const auto found = frame.values.find(id); found != frame.values.end()) return found->second;
  const Instance& instance = space_[id];
  return keep(frame, id, instance.is_computed() ? compute(frame, id) : State{read(frame, instance)});
}

State Evaluator::keep(Frame& frame, int id, const State& state) {
  const Instance& instance = space_[id];
  if (instance.is_computed() && !names_.values[instance.node].empty()) b_.name(state[0], names_.values[instance.node]);
  const std::vector<NodeId>& stored = kernel_.side_outputs;
  if (instance.is_computed() && std::count(stored.begin(), stored.end(), instance.node) > 0 &&
      stored_.insert(id).second) {
    std::vector<Bound> bounds = frame.inside(instance.at, graph_[instance.node].shape);
    if (once_along_ >= 0 && !instance.depends_on(once_along_)) bounds.push_back(only_where_);
    store(instance.node, state, frame.at(instance.at), bounds);
  }
  return frame.values[id] = state;
}

tile::Value Evaluator::read(Frame& frame, const Instance& instance) {
  std::vector<Bound> bounds = frame.at(instance.bounds);
  if (!instance.is_load) {
    const tile::Value inner = value(frame, instance.operands[0]);
    return b_.masked(b_.holds(bounds), inner, instance.fill);
  }
  for (Bound& bound : frame.inside(instance.at, graph_[instance.node].shape)) bounds.push_back(std::move(bound));
  for (Bound& bound : frame.inside(instance.uses)) bounds.push_back(std::move(bound));
  if (moves_boxes) {
    return b_.name(
        load_box(b_, buffer(instance.node), graph_[instance.node].shape, frame.at(instance.at), bounds, instance.fill),
        names_.tensors[instance.node]);
  }
  const Node& tensor = graph_[instance.node];
  const auto is_summed = [&](int axis) { return space_.axes[axis].summed; };
  if (!is_float(tensor.dtype) && std::ranges::any_of(instance.uses, is_summed)) {
    const Index offset = flatten(frame.at(instance.at), tensor.shape);
    if (const auto shared =
            load_shared_by_lanes(b_, buffer(instance.node), offset, tensor.shape, bounds, instance.fill))
      return b_.name(*shared, names_.tensors[instance.node]);
  }
  const bool is_streamed =
      typical(element_count(graph_[instance.node].shape)) * 2 > typical(space_.points(space_.tiled_axes()));
  const tile::Value loaded = b_.load(buffer(instance.node), frame.at(instance.at), bounds, instance.fill,
                                     is_streamed ? reuse : tile::Reuse::Unknown);
  return b_.name(loaded, names_.tensors[instance.node]);
}

State Evaluator::compute(Frame& frame, int id) {
  const Instance& instance = space_[id];
  const Node& node = graph_[instance.node];
  if (const Fill* fill = node.as<Fill>()) return {b_.constant(fill->value, compute_type(node.dtype))};
  if (node.is<Iota>()) return {b_.cast(b_.affine(frame.at(instance.position)), DType::Int64)};
  if (const Part* part = node.as<Part>()) return {evaluate(frame, instance.operands[0])[part->position]};
  if (node.is<Guarded>() || node.is<Slot>() || node.is<Copy>()) return evaluate(frame, instance.operands[0]);
  if (node.is<Reduce>() || node.is<Scan>() || node.is<Contract>()) return anchor_(frame, id);
  if (node.is<Gather>()) return {write_gather(frame, instance)};
  const Op op = std::get<Map>(node.operation).op;
  std::vector<tile::Value> operands;
  for (const int operand : instance.operands) operands.push_back(value(frame, operand));
  if (node.as<Map>()->rounding == Rounding::Skipped) return {operands[0]};
  if (masks_rows(graph_, instance.node) && !moves_boxes && operand_instances(graph_, space_).contains(id)) {
    int source = instance.operands[1];
    while (space_[source].is_computed() && graph_[space_[source].node].is<Gather>())
      source = space_[source].operands[0];
    if (const Instance& load = space_[source]; load.is_load && load.bounds.empty()) {
      std::vector<Bound> bounds = frame.inside(load.at, graph_[load.node].shape);
      for (Bound& bound : frame.inside(load.uses)) bounds.push_back(std::move(bound));
      bounds.push_back({tile::Builder::as_index(b_.cast(b_.apply(Op::Not, {operands[0]}), DType::Int32), 2), 1});
      return {b_.name(b_.load(buffer(load.node), frame.at(load.at), bounds), names_.tensors[load.node])};
    }
  }
  if (op == Op::Within) return {write_check(frame, instance, operands[0], operands[1])};
  if (op == Op::Bitcast) return {b_.bitcast(b_.cast(operands[0], graph_[node.operands[0]].dtype), node.dtype)};
  return {op == Op::Cast ? b_.cast(operands[0], node.dtype) : b_.apply(op, operands)};
}

tile::Value Evaluator::lies_within(tile::Value position, tile::Value extent) {
  return b_.apply(Op::And, {b_.apply(Op::Le, {b_.constant_like(position, int64_t{0}), position}),
                            b_.apply(Op::Lt, {position, extent})});
}

/// Lanes outside the tensor hold anything, and do not count.
tile::Value Evaluator::write_check(const Frame& frame, const Instance& instance, tile::Value position,
                                   tile::Value extent) {
  std::vector<Bound> bounds = frame.inside(instance.at, graph_[instance.node].shape);
  for (Bound& bound : frame.inside(instance.uses)) bounds.push_back(std::move(bound));
  const tile::Value is_inside = lies_within(position, extent);
  const std::optional<tile::Value> counts = b_.holds(bounds);
  b_.assert_in_range(counts ? b_.apply(Op::Or, {is_inside, b_.apply(Op::Not, {*counts})}) : is_inside);
  return position;
}

tile::Value Evaluator::write_gather(Frame& frame, const Instance& instance) {
  const int chooser = instance.operands[1];
  const tile::Value wanted = b_.cast(value(frame, chooser), DType::Int64);
  for (size_t axis = 0; axis < space_.axes.size(); ++axis) {
    const Extent extent = space_.axes[axis].extent;
    if (space_.axes[axis].chosen_by != chooser) continue;
    const tile::Value last = is_run_time(extent) ? b_.cast(b_.affine(Index(extent) - 1), DType::Int64)
                                                 : b_.constant_like(wanted, fixed(extent) - 1);
    const tile::Value nearest =
        b_.apply(Op::Min, {b_.apply(Op::Max, {wanted, b_.constant_like(wanted, int64_t{0})}), last});
    frame.bind({static_cast<int>(axis)}, tile::Builder::as_index(b_.name(nearest, "position"), extent));
  }
  return value(frame, instance.operands[0]);
}

}  // namespace kw
