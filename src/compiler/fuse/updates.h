#pragma once

#include <set>

#include "compiler/ir/source_graph.h"

/// Which Update nodes write into memory, and into whose. The graph is functional, so a write in place is right only
/// if all that reads the old value has run before it.
namespace kw {

/// Moves each update onto the tensor that its target is a view of, and makes overlays of those that are not worth a
/// write: few or small ones into a tensor that the caller does not see. Unless `can_write`, it keeps only those that
/// have no cheap overlay.
Graph with_worthwhile_updates(const Graph& graph, const SourceGraph& source, bool can_write);

/// Whether an Update's or a Slot's result may depend on the order in which its values arrive.
bool depends_on_order(const Graph& graph, const Node& write);

/// Replaces each Update by a Slot and a Filled node. The slot is in the target's own memory if that is an input which
/// `forward` overwrites with the result, or if the old value is dead; and else in a copy. A large input that is
/// overwritten as a whole gets a slot too.
///
/// What follows from the old value and is needed after the write becomes a Copy before it. So nothing that comes later
/// may reorder or merge nodes, and a kernel is moved only as `with_riders` does.
Graph with_updates_in_place(const Graph& graph, const SourceGraph& source);

}  // namespace kw
