#pragma once

#include "compiler/anchors/attention/attention.h"
#include "compiler/anchors/contraction/dot_loop.h"

namespace kw {

/// A tile is some queries by all the values' columns, and `depth_block` keys are taken at a time.
std::vector<Schedule> attention_schedules(const Graph& graph, const Kernel& kernel, const AttentionParts& parts,
                                          const Chip& chip);
/// One that skips no key that would have to be watched.
Schedule attention_fallback(const Graph& graph, const Kernel& kernel, const AttentionParts& parts, const Chip& chip);

/// The share of an attention that one program has.
struct AttentionShare {
  Index first_row;
  Index key_part;
};

/// Writes one tile's loop over the keys, with a running softmax. Under a causal mask it stops at the diagonal, and
/// tests the mask only there. Gives the result, or if the keys are in parts, what `merged_key_parts` takes.
State write_attention_loop(tile::Builder& builder, const Graph& graph, const Space& space, const AttentionParts& parts,
                           const Schedule& schedule, const AttentionShare& share, const Frame& frame,
                           const std::function<tile::Value(Frame&, int instance)>& evaluate);

}  // namespace kw
