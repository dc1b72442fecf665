#include "compiler/rewrite/join_updates.h"

#include "compiler/ir/builder.h"

namespace kw {

namespace {

/// Whether the update writes its values as they are, to the positions along one axis that end at `end`.
bool writes_piece(const Builder& builder, const Node& update, size_t axis, int64_t end) {
  if (!update.is<Update>() || update.operands.size() != 2) return false;
  Shape shape = builder[update.operands[0]].shape;
  if (shape.size() != update.shape.size() || is_run_time(shape[axis])) return false;
  Coordinates at = axes_of(shape);
  at[axis] = at[axis] + (end - fixed(shape[axis]));
  shape[axis] = update.shape[axis];
  return shape == update.shape && at == update.as<Update>()->region.at;
}

}  // namespace

Graph join_updates(const Graph& graph) {
  return rebuild(graph, [](Builder& builder, const Node& node, NodeId /*old*/) {
    for (size_t axis = 0; node.is<Update>() && !depends_on_sizes(node) && axis < node.shape.size(); ++axis) {
      std::vector<NodeId> pieces;
      int64_t end = fixed(node.shape[axis]);
      const Node* update = &node;
      for (; end > 0 && writes_piece(builder, *update, axis, end); update = &builder[update->operands[1]]) {
        pieces.insert(pieces.begin(), update->operands[0]);
        end -= fixed(builder[pieces[0]].shape[axis]);
      }
      if (end == 0 && pieces.size() > 1 && update->is<Fill>())
        return builder.add({Join{static_cast<int>(axis)}, pieces, node.shape, node.dtype});
    }
    return builder.add(node);
  });
}

}  // namespace kw
