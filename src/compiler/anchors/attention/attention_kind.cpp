#include <algorithm>

#include "compiler/anchors/attention/attention_loop.h"
#include "compiler/anchors/kinds.h"

namespace kw {

namespace {

bool matches(const Graph& graph, const Space& space) {
  const std::vector<int> contractions = computed<Contract>(graph, space);
  return std::any_of(contractions.begin(), contractions.end(),
                     [&](int id) { return graph[space[id].node].as<Contract>()->anchor == Anchor::Attention; });
}

Refusal attention_refusal(const Graph& graph, const Kernel& kernel, const Space& space, NodeId node,
                          const TargetMachine& target) {
  const std::optional<AttentionParts> parts = find_attention(graph, space);
  if (!parts) return "the kernel would hold two contractions";
  if (!computed<Reduce>(graph, space).empty()) return "its epilogue cannot reduce";
  if (parts->result != space.root) return "only a change of layout can follow attention";
  return product_refusal(graph, kernel, space, node, target);
}

AttentionParts parts_of(const Graph& graph, const Space& space) {
  const std::optional<AttentionParts> parts = find_attention(graph, space);
  if (!parts) broken("fusion keeps an attention whole");
  return *parts;
}

std::vector<Schedule> schedules(const Graph& graph, const Kernel& kernel, const Space& space, const Chip& chip) {
  return attention_schedules(graph, kernel, parts_of(graph, space), chip);
}

std::map<int, State> write(const AnchorSite& site) {
  const AttentionParts parts = parts_of(site.graph, site.space);
  return {
      {parts.result, write_attention_loop(site.builder, site.graph, site.space, parts, site.schedule,
                                          {site.placements.back().origin, site.key_part}, site.frame, site.evaluate)}};
}

}  // namespace

const KernelKind kAttentionKind{matches, attention_refusal, schedules, write};

}  // namespace kw
