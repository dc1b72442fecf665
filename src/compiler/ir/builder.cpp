#include "compiler/ir/builder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "compiler/ir/arithmetic.h"

namespace kw {

namespace {

/// A float32 literal keeps the digits that it was written with, which targets round: 0.1 reads better than its
/// rounding.
Scalar literal(const Scalar& value, DType dtype) {
  const Scalar rounded = convert(value, dtype);
  return dtype == DType::Float32 && std::isnormal(as_double(rounded)) ? as_double(value) : rounded;
}

/// `outer` followed by the access of the view that it reads.
Access through(const Access& outer, const Access& inner) {
  Access joined = inner.at(outer.coordinates);
  for (const Bound& bound : outer.bounds) {
    if (std::find(joined.bounds.begin(), joined.bounds.end(), bound) == joined.bounds.end()) {
      joined.bounds.push_back(bound);
    }
  }
  return joined;
}

bool is_affine(const Index& value) {
  return std::all_of(value.terms().begin(), value.terms().end(),
                     [](const Index::Term& term) { return !term.dividend; });
}

/// Whether a contraction can read through this view without dividing an index.
bool is_transparent(const View& view) {
  const Access& access = view.access;
  return as_double(view.fill) == 0 && std::all_of(access.coordinates.begin(), access.coordinates.end(), is_affine) &&
         std::all_of(access.bounds.begin(), access.bounds.end(), [](const Bound& b) { return is_affine(b.value); });
}

bool never_reads(const Access& access) {
  return std::any_of(access.bounds.begin(), access.bounds.end(), [](const Bound& b) { return b.never_holds(); });
}

/// With run-time sizes, two shapes may agree for a reason that only capture knows.
void ensure_fit(bool fits, const Shape& a, const Shape& b, std::string_view rule) {
  if (!fits && is_run_time(element_count(a) * element_count(b).run_time_part()))
    throw NeedsFixedSize(std::string(rule));
  ensure(fits, rule);
}

bool is_random(const Node& node) { return node.is<Library>() && node.as<Library>()->is_random; }

}  // namespace

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape shape = a;
  for (size_t axis = 0; axis < b.size(); ++axis) {
    if (b[axis] != 1) shape[axis + a.size() - b.size()] = b[axis];
  }
  return shape;
}

NodeId Builder::add(Node node) {
  if (node.source < 0) node.source = source_;
  if (node.is<View>()) return add_view(std::move(node));
  if (node.is<Map>()) return add_map(std::move(node));
  if (const auto* iota = node.as<Iota>(); iota != nullptr && iota->value.is_constant()) {
    node.operation = Fill{iota->value.constant()};
  }
  if (auto* constant = std::get_if<Fill>(&node.operation)) constant->value = literal(constant->value, node.dtype);
  return append(std::move(node));
}

NodeId Builder::append(Node node) {
  if (!is_random(node)) {
    const auto [entry, is_new] = known_.try_emplace(to_string(node), graph_.size());
    if (!is_new) return entry->second;
  }
  graph_.nodes.push_back(std::move(node));
  return graph_.size() - 1;
}

NodeId Builder::add_view(Node node) {
  View& outer = std::get<View>(node.operation);
  std::erase_if(outer.access.bounds, [](const Bound& bound) { return bound.always_holds(); });
  const bool is_total = outer.access.bounds.empty();
  outer.fill = literal(is_total ? int64_t{0} : outer.fill, node.dtype);
  const auto become = [&](Operation leaf) { return add({std::move(leaf), {}, node.shape, node.dtype, node.source}); };
  if (never_reads(outer.access)) return become(Fill{outer.fill});

  const Node& operand = graph_[node.operands[0]];
  if (is_total && node.shape == operand.shape && outer.access.coordinates == axes_of(node.shape)) {
    return node.operands[0];
  }
  if (const auto* constant = operand.as<Fill>(); constant != nullptr && (is_total || constant->value == outer.fill)) {
    return become(*constant);
  }
  if (const auto* iota = operand.as<Iota>(); iota != nullptr && is_total) {
    return become(Iota{iota->value.substitute(outer.access.coordinates)});
  }
  const auto* inner = operand.as<View>();
  if (inner != nullptr && (is_total || inner->access.bounds.empty() || inner->fill == outer.fill)) {
    outer = {through(outer.access, inner->access), is_total ? inner->fill : outer.fill};
    node.operands = operand.operands;
    return add_view(std::move(node));
  }
  return append(std::move(node));
}

NodeId Builder::add_map(Node node) {
  const Op op = node.as<Map>()->op;
  const Node& last = graph_[node.operands.back()];
  if (op == Op::Cast || op == Op::Bitcast) {
    if (last.dtype == node.dtype) return node.operands[0];
    const bool undoes_widening = op == Op::Cast && last.is<Map>() && last.as<Map>()->op == Op::Cast &&
                                 graph_[last.operands[0]].dtype == node.dtype && last.dtype == compute_type(node.dtype);
    if (undoes_widening) return last.operands[0];
  }
  if (const auto* iota = graph_[node.operands[0]].as<Iota>(); iota != nullptr && op == Op::Within) {
    const auto* extent = last.as<Fill>();
    if (extent != nullptr && Bound{iota->value, std::get<int64_t>(extent->value)}.always_holds())
      return node.operands[0];
  }
  std::vector<Scalar> constants;
  for (const NodeId operand : node.operands) {
    const auto* constant = graph_[operand].as<Fill>();
    if (constant == nullptr) break;
    constants.push_back(constant->value);
  }
  if (op == Op::Where && !constants.empty()) return node.operands[as_double(constants[0]) != 0 ? 1 : 2];
  if (constants.size() < node.operands.size()) return append(std::move(node));
  return add({Fill{apply(op, constants, last.dtype, node.dtype)}, {}, node.shape, node.dtype, node.source});
}

NodeId Builder::fill(Scalar value, Shape shape, DType dtype) { return add({Fill{value}, {}, std::move(shape), dtype}); }

NodeId Builder::fill_like(NodeId like, Scalar value) { return fill(value, graph_[like].shape, graph_[like].dtype); }

NodeId Builder::iota(Index value, Shape shape) {
  return add({Iota{std::move(value)}, {}, std::move(shape), DType::Int64});
}

NodeId Builder::map(Op op, std::vector<NodeId> operands) {
  Shape shape;
  for (const NodeId operand : operands) shape = broadcast_shapes(shape, graph_[operand].shape);
  for (NodeId& operand : operands) operand = broadcast(operand, shape);
  const DType dtype = is_comparison(op) ? DType::Bool : graph_[operands.back()].dtype;
  return add({Map{op}, std::move(operands), std::move(shape), dtype});
}

NodeId Builder::cast(NodeId value, DType dtype) { return add({Map{Op::Cast}, {value}, graph_[value].shape, dtype}); }

NodeId Builder::bitcast(NodeId value, DType dtype) {
  return add({Map{Op::Bitcast}, {value}, graph_[value].shape, dtype});
}

NodeId Builder::view(NodeId value, Shape shape, Access access, Scalar fill) {
  return add({View{std::move(access), fill}, {value}, std::move(shape), graph_[value].dtype});
}

NodeId Builder::reshape(NodeId value, Shape shape) {
  const Shape& from = graph_[value].shape;
  if (from == shape) return value;
  ensure_fit(element_count(from) == element_count(shape), from, shape, "a reshape changes the number of elements");
  // Runs of axes that hold equally many elements on both sides are reshaped apart, which keeps coordinates simple.
  const Coordinates axes = axes_of(shape);
  Access access;
  for (size_t old_axis = 0, new_axis = 0; old_axis < from.size();) {
    Shape run{from[old_axis++]};
    Index position;
    for (Extent count = 1; count != element_count(run);) {
      if (is_multiple(count, element_count(run))) {
        run.push_back(from[old_axis++]);
      } else {
        position = position * shape[new_axis] + axes[new_axis];
        count *= shape[new_axis++];
      }
    }
    for (const Index& at : unflatten(position, run)) access.coordinates.push_back(at);
  }
  return view(value, std::move(shape), std::move(access));
}

NodeId Builder::permute(NodeId value, const std::vector<int>& order) {
  Shape shape;
  Coordinates at(order.size());
  for (const int axis : order) {
    at[axis] = Index::variable(static_cast<int>(shape.size()), graph_[value].shape[axis]);
    shape.push_back(graph_[value].shape[axis]);
  }
  return view(value, std::move(shape), {std::move(at)});
}

NodeId Builder::broadcast(NodeId value, Shape shape) {
  const Shape& from = graph_[value].shape;
  if (from == shape) return value;
  ensure_fit(broadcast_shapes(from, shape) == shape && broadcast_shapes(shape, from) == shape, from, shape,
             "shapes do not broadcast");
  Access access{axes_of(from, static_cast<int>(shape.size() - from.size()))};
  return view(value, std::move(shape), std::move(access));
}

NodeId Builder::reduce(Reducer reducer, NodeId value, std::vector<int> axes) {
  std::sort(axes.begin(), axes.end());
  Shape shape = graph_[value].shape;
  for (const int axis : axes) shape[axis] = 1;
  return add({Reduce{reducer, std::move(axes)}, {value}, std::move(shape), graph_[value].dtype});
}

NodeId Builder::contract(NodeId lhs, NodeId rhs, Shape shape, Contract how) {
  const DType dtype = compute_type(graph_[lhs].dtype);
  for (auto [operand, access] : {std::pair{&lhs, &how.lhs}, std::pair{&rhs, &how.rhs}}) {
    std::erase_if(access->bounds, [](const Bound& bound) { return bound.always_holds(); });
    if (const auto* inner = graph_[*operand].as<View>(); inner != nullptr && is_transparent(*inner)) {
      *access = through(*access, inner->access);
      *operand = graph_[*operand].operands[0];
    }
  }
  if (element_count(how.summed) == 1) {
    // A tap that is absent must not meet an input that is not finite.
    how.lhs.bounds.insert(how.lhs.bounds.end(), how.rhs.bounds.begin(), how.rhs.bounds.end());
    return map(Op::Mul, {view(cast(lhs, dtype), shape, how.lhs), view(cast(rhs, dtype), shape, how.rhs)});
  }
  return add({std::move(how), {lhs, rhs}, std::move(shape), dtype});
}

NodeId Builder::part(NodeId pair, int position) {
  const Node& node = graph_[pair];
  const bool is_position = position == 1 && std::get<Reduce>(node.operation).reducer <= Reducer::ArgMin;
  return add({Part{position}, {pair}, node.shape, is_position ? DType::Int64 : node.dtype});
}

Graph Builder::finish(std::vector<NodeId> outputs) && {
  std::vector<bool> needed(graph_.nodes.size());
  for (const NodeId output : outputs) needed[output] = true;
  for (NodeId id = graph_.size(); id-- > 0;) {
    if (!needed[id] && !is_random(graph_[id])) continue;
    needed[id] = true;
    for (const NodeId operand : graph_[id].operands) needed[operand] = true;
  }
  Graph graph{{}, std::move(outputs)};
  std::vector<NodeId> moved(needed.size());
  for (NodeId id = 0; id < graph_.size(); ++id) {
    if (!needed[id]) continue;
    moved[id] = graph.size();
    graph.nodes.push_back(std::move(graph_.nodes[id]));
    for (NodeId& operand : graph.nodes.back().operands) operand = moved[operand];
  }
  for (NodeId& output : graph.outputs) output = moved[output];
  return graph;
}

Graph rebuild(const Graph& graph, const std::function<NodeId(Builder& builder, const Node& node, NodeId old)>& rule) {
  Builder builder;
  std::vector<NodeId> moved;
  for (Node node : graph.nodes) {
    for (NodeId& operand : node.operands) operand = moved[operand];
    builder.set_source(node.source);
    moved.push_back(rule(builder, node, static_cast<NodeId>(moved.size())));
  }
  std::vector<NodeId> outputs = graph.outputs;
  for (NodeId& output : outputs) output = moved[output];
  return std::move(builder).finish(std::move(outputs));
}

}  // namespace kw
