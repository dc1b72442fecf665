#pragma once

#include "kernels/source.h"

namespace kw::sm90 {

/// The flags are those of attention.cuh.
struct AttentionShape {
  std::string element;
  int depth = 64;    ///< of queries and keys: a multiple of 8, up to 256
  int columns = 64;  ///< of values, likewise
  bool is_causal = false;
  bool is_windowed = false;
  bool hides_keys = false;
  bool weighs_hidden = false;
  bool zeroes_empty_rows = false;
  bool changes_scores = false;
  bool is_labelled = false;
  bool is_mapped = false;
  bool drops = false;
  bool watches_keys = false;
  bool watches_values = false;

  bool may_be_irregular() const { return hides_keys || is_mapped || ((is_windowed || is_labelled) && weighs_hidden); }
};

struct AttentionForm {
  Instantiation instantiation;
  int keys = 0;  ///< in a block
};

inline constexpr int kAttentionQueries = 128;

AttentionForm attention_form(const AttentionShape& shape);

}  // namespace kw::sm90
