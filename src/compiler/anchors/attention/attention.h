#pragma once

#include <functional>
#include <optional>

#include "compiler/space/space.h"

namespace kw {

/// Finds a contraction, elementwise work on its result, a softmax and a second contraction, however they were spelled,
/// and where `fuses` agrees makes them one Anchor::Attention, whose scores never reach memory. `fuses` gets the second
/// contraction.
Graph with_attention(const Graph& graph, const std::function<bool(const Node&)>& fuses);

/// The nodes of every attention that lie between its two contractions, and the first of these.
std::set<NodeId> score_nodes(const Graph& graph);

/// A mask that hides all keys after query + diagonal.
struct Causality {
  int condition = -1;  ///< the instance that tells
  bool holds_when_seen = true;
  int64_t diagonal = 0;
  /// The most that their scores become. Unless that is minus infinity, they have weight in a row whose other scores are
  /// as low.
  double hidden_score = 0;
  bool adds = false;  ///< to their scores, so that one which is NaN stays so
};

/// A space's attention, by its instances and axes.
struct AttentionParts {
  int result = -1;
  int scores = -1;
  int query = -1;
  int key = -1;
  int value = -1;
  int query_axis = -1;  ///< none if each query has keys of its own
  int key_axis = -1;
  int depth_axis = -1;   ///< that queries and keys share
  int column_axis = -1;  ///< of the values
  std::optional<Causality> causality;
};

std::optional<AttentionParts> find_attention(const Graph& graph, const Space& space);

}  // namespace kw
