#pragma once

#include <map>

#include "compiler/anchors/attention/attention.h"

/// What can be proved of the elementwise work between an attention's contractions, so that its loop can skip keys.
namespace kw {

/// No product of a query and a key is taken to be as low as this.
inline constexpr double kLowestScore = -3.3e38;

std::optional<Causality> find_causality(const Graph& graph, const Space& space, const AttentionParts& parts);

/// A test that needs no scores, and that makes those of some keys minus infinity.
struct KeyMask {
  int condition = -1;  ///< the instance
  bool holds_when_seen = true;
  bool adds = false;  ///< as Causality's
};

std::optional<KeyMask> find_key_mask(const Graph& graph, const Space& space, const AttentionParts& parts);

/// Integer instances, as the numbers of packed documents are. A query sees only the keys whose label is its own.
struct Labels {
  int of_query = -1;
  int of_key = -1;
  bool are_alike = false;  ///< a query's is that of the key at its position
};

/// The masks that leave a key no weight in a row that sees any other.
struct Masks {
  std::optional<int64_t> diagonal;  ///< query i sees no key after i + diagonal
  std::optional<int64_t> window;    ///< nor any before i - window
  /// Instances that are the same for all queries: truth values, or biases that hide a key if at most kLowestScore.
  std::vector<int> of_keys;
  std::optional<Labels> labels;
  /// By instance, the value of each mask where it shows a key. A bias is then zero.
  std::map<int, Scalar> when_seen;
  bool weighs_hidden = false;   ///< hidden scores may be finite, and so have weight in a row that sees no key
  bool adds = false;            ///< as Causality's, for any of them
  std::optional<double> scale;  ///< if that is all that is done to the scores that are seen
};

/// The attention has a query axis.
Masks find_masks(const Graph& graph, const Space& space, const AttentionParts& parts);

}  // namespace kw
