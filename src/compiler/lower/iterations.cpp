#include "compiler/lower/iterations.h"

#include <algorithm>
#include <map>
#include <set>

#include "compiler/lower/families.h"

namespace kw {

namespace {

bool is_cast_to_compute_type(const Builder& builder, const Node& node) {
  if (!node.is<Map>() || node.as<Map>()->op != Op::Cast) return false;
  return compute_type(builder[node.operands[0]].dtype) == node.dtype;
}

/// `view` of each step of a tensor that has the steps first.
Value viewed_by_step(Value steps, const Node& view) {
  Shape shape = view.shape;
  shape.insert(shape.begin(), steps.extent(0));
  Access access = view.as<View>()->access.at(axes_of(view.shape, 1));
  access.coordinates.insert(access.coordinates.begin(), axes_of(shape)[0]);
  return steps.viewed(shape, access, view.as<View>()->fill);
}

class LoopBody {
 public:
  explicit LoopBody(const Call& call) : builder_(call.builder()), steps_(call.integer("steps")) {
    for (auto [name, list] :
         {std::pair{"states", &states_}, {"following", &following_}, {"items", &items_}, {"outputs", &outputs_}}) {
      for (const SourceValue& item : call.list(name)) list->push_back(call.tensor(item));
    }
    for (const std::vector<Value>* marks : {&states_, &items_}) {
      for (const Value mark : *marks) varying_.insert(mark.id());
    }
    NodeId last = 0;
    for (const std::vector<Value>* ends : {&following_, &outputs_}) {
      for (const Value end : *ends) last = std::max(last, end.id());
    }
    for (NodeId id = *varying_.begin(); id <= last; ++id) {
      if (std::ranges::any_of(builder_[id].operands, [&](NodeId it) { return varying_.contains(it); }))
        varying_.insert(id);
    }
  }

  Results unrolled() {
    Results states;
    for (const Value state : states_) states.push_back(marked(state));
    std::vector<std::vector<Value>> outputs(outputs_.size());
    for (int64_t step = 0; step < steps_; ++step) {
      std::map<NodeId, NodeId> moved;
      for (size_t i = 0; i < states.size(); ++i) moved[states_[i].id()] = states[i].id();
      for (const Value item : items_) moved[item.id()] = marked(item).sliced(0, step, 1).reshaped(item.shape()).id();
      const auto same = [](NodeId id) { return id; };
      for (size_t i = 0; i < states.size(); ++i)
        states[i] = Value(builder_, copied(following_[i].id(), builder_, moved, same));
      for (size_t i = 0; i < outputs.size(); ++i)
        outputs[i].push_back(unsqueezed({builder_, copied(outputs_[i].id(), builder_, moved, same)}, 0));
    }
    for (const std::vector<Value>& pieces : outputs) states.push_back(stacked(pieces));
    return states;
  }

  Results as_node() {
    Builder body;
    std::vector<NodeId> operands;
    const auto input = [&](Value outer, const Shape& shape) {
      operands.push_back(outer.id());
      return body.add({Input{static_cast<int>(operands.size()) - 1}, {}, shape, outer.dtype()});
    };
    std::map<NodeId, NodeId> moved;
    for (const Value state : states_) moved[state.id()] = input(marked(state), state.shape());
    for (const Value item : items_)
      moved[item.id()] = body.cast(input(narrowest(marked(item)), item.shape()), item.dtype());
    const std::function<NodeId(NodeId)> invariant = [&](NodeId id) {
      Node node = builder_[id];
      if (!node.is<View>() && !node.is<Fill>() && !node.is<Iota>() && !is_cast_to_compute_type(builder_, node))
        return input({builder_, id}, node.shape);
      for (NodeId& operand : node.operands) operand = copied(operand, body, moved, invariant);
      return body.add(std::move(node));
    };
    std::vector<NodeId> results;
    for (const Value next : following_) results.push_back(copied(next.id(), body, moved, invariant));
    std::vector<std::vector<Node>> views(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i)
      results.push_back(without_views(body, copied(outputs_[i].id(), body, moved, invariant), views[i]));

    const auto graph = std::make_shared<const Graph>(std::move(body).finish(results));
    const Iterate how{graph, steps_, static_cast<int>(states_.size()), static_cast<int>(items_.size())};
    const NodeId loop = builder_.add({how, operands});
    Results parts;
    for (int i = 0; i < std::ssize(results); ++i) {
      const Node& result = (*graph)[graph->outputs[i]];
      Shape shape = result.shape;
      if (i >= how.states) shape.insert(shape.begin(), steps_);
      parts.emplace_back(builder_, builder_.add({Part{i}, {loop}, shape, result.dtype}));
      if (i < how.states) continue;
      for (const Node& view : views[i - how.states]) parts.back() = viewed_by_step(parts.back(), view);
    }
    return parts;
  }

 private:
  static Value marked(Value mark) { return mark.sibling(mark.node().operands[0]); }

  static Value stacked(const std::vector<Value>& pieces) {
    Node joined{Library{}, {}, pieces[0].shape(), pieces[0].dtype()};
    joined.shape[0] = pieces.size();
    for (const Value piece : pieces) joined.operands.push_back(piece.id());
    std::string call = "torch.cat([";
    for (size_t i = 0; i < pieces.size(); ++i) call += (i > 0 ? ", {" : "{") + std::to_string(i) + "}";
    joined.operation = Library{"aten.cat.default", call + "])"};
    return pieces[0].sibling(pieces[0].builder().add(std::move(joined)));
  }

  /// What an output is a view of, which is how a kernel holds it. `views` get the way from there, in order.
  static NodeId without_views(Builder& body, NodeId id, std::vector<Node>& views) {
    const Node node = body[id];
    if (node.is<Map>() && node.as<Map>()->op == Op::Cast)
      return body.cast(without_views(body, node.operands[0], views), node.dtype);
    if (!node.is<View>() || !node.as<View>()->access.bounds.empty()) return id;
    const NodeId source = without_views(body, node.operands[0], views);
    views.push_back(node);
    return source;
  }

  NodeId copied(NodeId id, Builder& into, std::map<NodeId, NodeId>& moved,
                const std::function<NodeId(NodeId)>& invariant) const {
    if (const auto known = moved.find(id); known != moved.end()) return known->second;
    if (!varying_.contains(id)) return moved[id] = invariant(id);
    Node node = builder_[id];
    for (NodeId& operand : node.operands) operand = copied(operand, into, moved, invariant);
    return moved[id] = into.add(std::move(node));
  }

  Builder& builder_;
  int64_t steps_;
  std::vector<Value> states_;
  std::vector<Value> following_;
  std::vector<Value> items_;
  std::vector<Value> outputs_;
  std::set<NodeId> varying_;
};

}  // namespace

Value narrowest(Value x) {
  const Node node = x.node();
  if (is_cast_to_compute_type(x.builder(), node)) return x.sibling(node.operands[0]);
  if (!node.is<View>() && !node.is<Gather>()) return x;
  if (node.is<View>() && as_double(node.as<View>()->fill) != 0) return x;
  Node narrow = node;
  narrow.operands[0] = narrowest(x.sibling(node.operands[0])).id();
  narrow.dtype = x.builder()[narrow.operands[0]].dtype;
  return x.sibling(x.builder().add(std::move(narrow)));
}

bool is_loop_mark(const SourceOperator& op) { return op.target.starts_with("kernelwright.loop_"); }

Results lower_loop_mark(const Call& call, bool unrolled) {
  if (call.op().target == "kernelwright.loop_end.default")
    return unrolled ? LoopBody(call).unrolled() : LoopBody(call).as_node();
  // Nothing is folded into a call, and its operator's name keeps two marks of one tensor apart.
  const Value marked = call.tensor("of");
  const Library mark{call.op().target, call.op().name};
  return {marked.sibling(call.builder().add({mark, {marked.id()}, call.shape(), call.dtype()}))};
}

}  // namespace kw
