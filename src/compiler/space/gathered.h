#pragma once

#include "compiler/space/space.h"

// A grouped matmul is a batch whose members each gather their matrix, and their rows. Stored, those gathers would be
// larger than the weights, so the contraction's kernel reads through them.

namespace kw {

/// Whether the node only moves or widens the values of its first operand.
bool is_read_through(const Graph& graph, NodeId id);

/// Whether it is its second operand with zeros in whole rows, which a load can make by a mask.
bool masks_rows(const Graph& graph, NodeId id);

/// Whether an operand has such rows, under any widening cast.
bool has_masked_rows(const Graph& graph, NodeId id);

/// Whether an operand of this contraction is gathered a whole matrix at a time.
bool chooses_matrices(const Graph& graph, const Node& contraction);

/// The instance of a Bool, if all that the space does with a contraction's sums is to take them where that holds.
std::optional<int> condition_of_use(const Graph& graph, const Space& space, int contraction);

}  // namespace kw
