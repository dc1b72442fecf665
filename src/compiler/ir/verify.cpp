#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "compiler/ir/graph.h"
#include "compiler/ir/operations.h"

namespace kw {

namespace {

/// The rules for one node.
class Checker {
 public:
  Checker(const Graph& graph, NodeId id) : graph_(graph), id_(id), node_(graph[id]) {}

  void run() const {
    for (const NodeId id : node_.operands) {
      require(id >= 0 && id < id_, "operands come before their users");
      require(gives_tuple(graph_[id]) == node_.is<Part>(), "parts, and nothing else, read pairs and tuples");
      require(element_count(graph_[id].shape) != 0 || node_.is<Library>() || node_.is<Part>(),
              "only library calls read empty tensors");
    }
    std::visit([&](const auto& kind) { check(kind); }, node_.operation);
  }

 private:
  void require(bool holds, std::string_view rule) const {
    if (!holds) broken(fmt::format("%{}: {} breaks the rule that {}", id_, to_string(node_), rule));
  }

  const Node& operand(size_t position) const { return graph_[node_.operands[position]]; }
  void takes(size_t count) const { require(node_.operands.size() == count, "each kind has its number of operands"); }
  bool is_axis(int axis) const { return axis >= 0 && static_cast<size_t>(axis) < node_.shape.size(); }

  void check_literal(const Scalar& value) const {
    require(std::holds_alternative<double>(value) == is_float(node_.dtype), "a literal is of its dtype's kind");
  }

  void check_variables(const Index& value, const Shape& space) const {
    value.substitute([&](int id, Extent extent) {
      require(static_cast<size_t>(id) < space.size() && space[id] == extent, "variables have their axis's extent");
      return Index::variable(id, extent);
    });
  }

  /// Ranges are not tight, so that coordinates stay inside their operand is left to the evaluator.
  void check_access(const Access& access, const Shape& space, const Node& source) const {
    require(access.coordinates.size() == source.shape.size(), "an access has a coordinate for each axis");
    for (const Index& at : access.coordinates) check_variables(at, space);
    for (const Bound& bound : access.bounds) check_variables(bound.value, space);
  }

  void check(const Input& /*input*/) const { takes(0); }
  void check(const Library& /*library*/) const {}

  void check(const Fill& fill) const {
    takes(0);
    check_literal(fill.value);
  }

  void check(const Iota& iota) const {
    takes(0);
    require(node_.dtype == DType::Int64, "an iota is int64");
    check_variables(iota.value, node_.shape);
  }

  void check(const Map& map) const {
    if (map.op == Op::Cast && node_.operands.size() > 1) {
      const auto is_alike = [&](NodeId other) { return graph_[other].shape == node_.shape; };
      return require(std::ranges::all_of(node_.operands, is_alike), "a tie's operands have its shape");
    }
    takes(arity(map.op));
    const DType from = operand(node_.operands.size() - 1).dtype;
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      require(operand(i).shape == node_.shape, "a map's operands have its shape");
      require(operand(i).dtype == (map.op == Op::Where && i == 0 ? DType::Bool : from), "operands share a dtype");
    }
    require(info_of(map.op).takes(is_float(from)), "an operation suits its dtype");
    if (map.op == Op::Bitcast) {
      require(byte_size(from) == byte_size(node_.dtype), "a bitcast keeps the size");
    } else if (map.op != Op::Cast) {
      require(node_.dtype == (is_comparison(map.op) ? DType::Bool : from), "a map has its operation's dtype");
    }
  }

  void check(const View& view) const {
    takes(1);
    require(node_.dtype == operand(0).dtype, "a view keeps the dtype");
    check_access(view.access, node_.shape, operand(0));
    if (!view.access.bounds.empty()) check_literal(view.fill);
  }

  void check(const Copy& /*copy*/) const {
    takes(1);
    require(operand(0).shape == node_.shape && operand(0).dtype == node_.dtype, "a copy is its operand");
  }

  void check(const Join& joined) const {
    require(is_axis(joined.axis), "a join runs along an axis");
    Index total;
    for (const NodeId id : node_.operands) {
      Shape shape = graph_[id].shape;
      total = total + std::exchange(shape.at(joined.axis), node_.shape[joined.axis]);
      require(shape == node_.shape && graph_[id].dtype == node_.dtype, "a join's pieces differ only along its axis");
    }
    require(total == node_.shape[joined.axis], "a join is as long as its pieces");
  }

  void check(const Blank& /*blank*/) const { takes(0); }

  void check(const Region& region) const {
    takes(2 + region.extents.size());
    require(operand(0).dtype == node_.dtype && operand(1).dtype == node_.dtype, "a write keeps the dtype");
    Shape space = operand(0).shape;
    for (size_t i = 2; i < node_.operands.size(); ++i)
      require(operand(i).shape == space && operand(i).dtype == DType::Int64, "positions are int64, one for each value");
    space.insert(space.end(), region.extents.begin(), region.extents.end());
    check_access({region.at}, space, operand(1));
    require(!region.reducer || (!region.extents.empty() && (region.reducer == Reducer::Sum || !is_float(node_.dtype))),
            "only positions combine values, and floats only by a sum");
  }

  void check(const Update& update) const {
    check(update.region);
    require(operand(1).shape == node_.shape, "an update has its target's shape");
  }

  void check(const Slot& slot) const {
    check(slot.region);
    require(operand(0).shape == node_.shape, "a slot is its values");
  }

  void check(const Filled& /*filled*/) const {
    require(node_.operands.size() > 1 && operand(1).is<Slot>() && operand(0).shape == node_.shape,
            "a tensor is filled by slots");
  }

  void check(const Reduce& reduce) const {
    takes(reduce.reducer == Reducer::Sum ? std::max<size_t>(node_.operands.size(), 1) : 1);
    for (const NodeId other : node_.operands)
      require(graph_[other].shape == operand(0).shape && graph_[other].dtype == node_.dtype, "joint sums are alike");
    require(node_.dtype == operand(0).dtype && node_.dtype == compute_type(node_.dtype),
            "a reduction has its operand's dtype, which is not a half type");
    require(std::adjacent_find(reduce.axes.begin(), reduce.axes.end(), std::greater_equal<>()) == reduce.axes.end(),
            "reduced axes are sorted");
    Shape shape = operand(0).shape;
    for (const int axis : reduce.axes) {
      require(is_axis(axis) && shape.size() == node_.shape.size(), "reduced axes exist");
      shape[axis] = 1;
    }
    require(shape == node_.shape, "reduced axes stay, with extent one");
    require(reduce.reducer < Reducer::Moments || is_float(node_.dtype), "moments and softmax are of floats");
  }

  void check(const Scan& scan) const {
    takes(1);
    require(scan.reducer <= Reducer::Product && is_axis(scan.axis), "a scan sums or multiplies along an axis");
    require(node_.shape == operand(0).shape && node_.dtype == operand(0).dtype, "a scan keeps shape and dtype");
    require(node_.dtype == compute_type(node_.dtype), "a scan is not of a half type");
  }

  void check(const Recur& recur) const {
    takes(recur.gates() > 1 ? 4 : 3);
    const Shape& first = operand(2).shape;
    require(first.size() == 3 && node_.shape.size() == 4, "states have their axes");
    const Extent width = first[0] * first[2];
    require(is_at_most(first[0], 2) && node_.shape == Shape{recur.states(), node_.shape[1], first[1], width} &&
                operand(0).shape == Shape{node_.shape[1], first[1], width * recur.gates()} &&
                operand(1).shape == Shape{width * recur.gates(), first[2]},
            "a recurrence's operands agree");
    require(recur.gates() == 1 || operand(3).shape == (recur.cell == Cell::Lstm ? first : Shape{width * recur.gates()}),
            "a gated cell has its state or bias");
    require(is_float(node_.dtype) && node_.dtype == operand(0).dtype && node_.dtype == compute_type(operand(1).dtype),
            "a recurrence has its weights' compute type");
  }

  void check(const Sort& sort) const {
    takes(1);
    const Shape& keys = operand(0).shape;
    require(node_.dtype == operand(0).dtype && !is_float(node_.dtype) && byte_size(node_.dtype) >= 4,
            "keys are wide integers");
    require(!keys.empty() && keys.size() == node_.shape.size() &&
                std::equal(keys.begin(), keys.end() - 1, node_.shape.begin()) && sort.run >= 1 &&
                is_at_most(node_.shape.back(), fixed(keys.back())),
            "a sort keeps some of each row");
  }

  void check(const Iterate& loop) const {
    verify(*loop.body);
    for (int i = 0; i < loop.states; ++i) {
      const Node& next = (*loop.body)[loop.body->outputs.at(i)];
      require(next.shape == operand(i).shape && next.dtype == operand(i).dtype, "a state keeps its shape and dtype");
    }
    for (int i = loop.states; i < loop.states + loop.sequences; ++i)
      require(operand(i).shape.at(0) == loop.steps, "a sequence has an item for each step");
  }

  void check(const Contract& contract) const {
    takes(contract.is_packed ? std::clamp<size_t>(node_.operands.size(), 2, 4) : 2);
    const bool attends = contract.anchor == Anchor::Attention;
    const DType right = operand(1).dtype;
    require(is_float(right) && operand(0).dtype == (attends || node_.operands.size() == 3 ? DType::Float32 : right),
            "factors share a float dtype");
    require(node_.dtype == (attends ? right : compute_type(right)), "a contraction has its factors' compute type");
    Shape space = node_.shape;
    space.insert(space.end(), contract.summed.begin(), contract.summed.end());
    check_access(contract.lhs, space, operand(0));
    check_access(contract.rhs, space, operand(1));
  }

  void check(const Guarded& /*guarded*/) const {
    takes(std::clamp<size_t>(node_.operands.size(), 3, 4));
    require(operand(0).shape == node_.shape && operand(1).shape == node_.shape && operand(1).is<Contract>(),
            "a guarded node chooses between two results of one contraction");
  }

  void check(const Gather& gather) const {
    takes(2);
    require(is_axis(gather.axis) && operand(0).shape.size() == node_.shape.size(), "a gather keeps the rank");
    require(operand(1).shape == node_.shape && !is_float(operand(1).dtype), "positions are integers of its shape");
    require(node_.dtype == operand(0).dtype, "a gather keeps the dtype");
    for (int axis = 0; is_axis(axis); ++axis) {
      const Index beyond = Index(node_.shape[axis]) - operand(0).shape[axis];
      require(axis == gather.axis || beyond.range().low <= 0, "a gather stays inside its source");
    }
  }

  void check(const Part& part) const {
    takes(1);
    const auto* reduce = operand(0).as<Reduce>();
    if (reduce == nullptr) return;
    const bool is_position = part.position == 1 && gives_pair(reduce->reducer) && reduce->reducer <= Reducer::ArgMin;
    require(part.position >= 0 && part.position < std::max<int64_t>(std::ssize(operand(0).operands), 2),
            "a pair has two parts, and a joint sum one for each operand");
    require(node_.shape == operand(0).shape && node_.dtype == (is_position ? DType::Int64 : operand(0).dtype),
            "a part has its pair's shape and dtype");
  }

  const Graph& graph_;
  NodeId id_;
  const Node& node_;
};

}  // namespace

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) Checker(graph, id).run();
  for (const NodeId output : graph.outputs) {
    ensure(output >= 0 && output < graph.size() && !gives_tuple(graph[output]),
           "an output is not a tensor of the graph");
  }
}

}  // namespace kw
