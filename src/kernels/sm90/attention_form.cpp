#include "kernels/sm90/attention_form.h"

#include <bit>

#include "kernels/sm90/machine.h"

namespace kw::sm90 {

AttentionForm attention_form(const AttentionShape& shape) {
  constexpr int64_t kBarrierBytes = 512;
  const int head = static_cast<int>(std::bit_ceil<unsigned>(std::max({shape.depth, shape.columns, 64})));
  const int keys = head == 256 ? 64 : 128;
  const int query_buffers = head == 256 ? 1 : 2;
  const int stages = head == 64 ? 8 : 5;
  // Work on the scores needs the registers that wider queries would take.
  const bool holds_queries =
      head <= (shape.changes_scores || shape.may_be_irregular() || shape.is_labelled || shape.drops ? 64 : 128);
  return {{"attention.cuh",
           {form_type("Element", shape.element),
            form_number("kDepth", shape.depth),
            form_number("kColumns", shape.columns),
            form_number("kHead", head),
            form_number("kKeys", keys),
            form_number("kQueryBuffers", query_buffers),
            form_number("kStages", stages),
            form_flag("kHoldsQueries", holds_queries),
            form_flag("kCausal", shape.is_causal),
            form_flag("kWindowed", shape.is_windowed),
            form_flag("kHidesKeys", shape.hides_keys),
            form_flag("kWeighsHidden", shape.weighs_hidden),
            form_flag("kZeroesEmptyRows", shape.zeroes_empty_rows),
            form_flag("kChangesScores", shape.changes_scores),
            form_flag("kLabelled", shape.is_labelled),
            form_flag("kMapped", shape.is_mapped),
            form_flag("kDrops", shape.drops),
            form_flag("kWatchesKeys", shape.watches_keys),
            form_flag("kWatchesValues", shape.watches_values),
            form_product("scores", shape.element, keys, {.is_a_in_registers = holds_queries}),
            form_product("weigh", shape.element, head, {.is_a_in_registers = true, .is_b_transposed = true})},
           3 * kWarpgroup,
           int64_t{2} * head * (kAttentionQueries * query_buffers + keys * stages) + kBarrierBytes},
          keys};
}

}  // namespace kw::sm90
