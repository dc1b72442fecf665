#pragma once

#include "compiler/anchors/attention/attention.h"
#include "compiler/tile/evaluator.h"
#include "compiler/tile/schedule.h"

/// Zero times a value that is not finite is NaN, so in eager PyTorch even a hidden key spreads one. A kernel that skips
/// keys is therefore watched: if any of them is not finite, the fallback does the work again and skips none.
namespace kw {

/// What must be finite for a kernel to give eager's result.
enum class Watch { Nothing, Values, KeysAndValues };

/// With so few queries, as in a step of decoding, watching keys would take as long as attending to them. Such a kernel
/// alone skips them unwatched, so that it reads a cache only as far as the position.
bool has_few_queries(const Space& space, const AttentionParts& parts);

/// For masks that hide keys by adding to their scores, or else by replacing them.
Watch watch_for(const Graph& graph, const Space& space, const AttentionParts& parts, bool adds);
Watch watch_for(const Graph& graph, const Space& space, const AttentionParts& parts, const Schedule& schedule);

struct Watching {
  tile::Program program;
  tile::Buffer misfits;  ///< one for each of its programs, positive if that saw what is not finite
};

Watching watching(const Graph& graph, const Kernel& kernel, const AttentionParts& parts, Watch watch,
                  const Names& names, const Chip& chip);

}  // namespace kw
