#include <algorithm>

#include "compiler/ir/builder.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

/// Whether the node shows each element of its operand once, as a permutation or a reshape does.
bool is_rearrangement(const Builder& builder, const Node& node) {
  const View* view = node.as<View>();
  if (view == nullptr || !view->access.bounds.empty()) return false;
  const Shape& whole = builder[node.operands[0]].shape;
  const Index offset = flatten(view->access.coordinates, whole);
  Extent covered = 1;
  for (size_t count = 0; count < offset.terms().size(); ++count) {
    const auto next = std::find_if(offset.terms().begin(), offset.terms().end(), [&](const Index::Term& term) {
      return term.kind == Index::Kind::Variable && term.factor == covered;
    });
    if (next == offset.terms().end()) return false;
    covered *= next->size;
  }
  return covered == element_count(whole) && covered == element_count(node.shape);
}

NodeId composed(Builder& builder, Node update);

/// `update`, which is of a view that reads `whole` through `access`, as one of `whole`.
NodeId moved_onto(Builder& builder, Node update, NodeId whole, const Access& access) {
  Coordinates& at = std::get<Update>(update.operation).region.at;
  at = substitute(access.coordinates, at);
  update.operands[1] = whole;
  update.shape = builder[whole].shape;
  return composed(builder, std::move(update));
}

/// If the values are what the region held, with updates of their own: the target with just those.
std::optional<NodeId> with_inner_updates(Builder& builder, const Node& outer) {
  const Node values = builder[outer.operands[0]];
  std::vector<Node> inner;
  NodeId first = values.is<View>() ? values.operands[0] : outer.operands[0];
  for (; builder[first].is<Update>() && first != outer.operands[1]; first = inner.back().operands[1])
    inner.push_back(builder[first]);
  const Node part = builder[first];
  if (inner.empty() || !part.is<View>() || !part.as<View>()->access.bounds.empty() ||
      part.operands[0] != outer.operands[1] || element_count(part.shape) != element_count(values.shape)) {
    return std::nullopt;
  }
  Access held = part.as<View>()->access;
  if (const View* view = values.as<View>())
    held = {substitute(held.coordinates, view->access.coordinates), view->access.bounds};
  if (held != Access{outer.as<Update>()->region.at}) return std::nullopt;
  NodeId whole = outer.operands[1];
  for (auto it = inner.rbegin(); it != inner.rend(); ++it)
    whole = moved_onto(builder, *it, whole, part.as<View>()->access);
  return whole;
}

NodeId composed(Builder& builder, Node update) {
  const Node target = builder[update.operands[1]];
  const bool is_plain = update.operands.size() == 2;
  if (is_plain && update.as<Update>()->region.at == axes_of(update.shape)) return update.operands[0];
  if (is_rearrangement(builder, target) &&
      (builder[target.operands[0]].is<Input>() || builder[target.operands[0]].is<Update>())) {
    const Access& access = target.as<View>()->access;
    return builder.view(moved_onto(builder, std::move(update), target.operands[0], access), target.shape, access);
  }
  const std::optional<NodeId> direct = is_plain ? with_inner_updates(builder, update) : std::nullopt;
  return direct ? *direct : builder.add(std::move(update));
}

}  // namespace

Graph compose_updates(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, const Node& node, NodeId /*old*/) {
    return node.is<Update>() ? composed(builder, node) : builder.add(node);
  });
}

}  // namespace kw
