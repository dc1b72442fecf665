#include "compiler/decisions.h"

#include <algorithm>

#include "compiler/anchors/attention/attention.h"
#include "compiler/anchors/attention/gathered_biases.h"
#include "compiler/anchors/contraction/strategy.h"
#include "compiler/anchors/iteration/iteration.h"
#include "compiler/anchors/recurrence/recurrence.h"
#include "compiler/fuse/frozen.h"
#include "compiler/fuse/joins.h"
#include "compiler/fuse/layouts.h"
#include "compiler/fuse/riders.h"
#include "compiler/fuse/roundings.h"
#include "compiler/fuse/sequels.h"
#include "compiler/fuse/siblings.h"
#include "compiler/fuse/updates.h"
#include "compiler/host/forward.h"
#include "compiler/host/naming.h"
#include "compiler/lower/lower.h"
#include "compiler/rewrite/rewrite.h"
#include "compiler/rewrite/widen_exponents.h"

namespace kw {

namespace {

/// From this many kernels, a CUDA graph is the favourite if its copies take less than this for each.
constexpr size_t kFewestFavouringReplay = 10;
constexpr double kReplaySecondsPerKernel = 5e-6;
constexpr int64_t kMostReplayedBytes = int64_t{64} << 20;

class Decider : public Decided {
 public:
  Decider(SourceGraph given, const TargetMachine& target, const Choices& choices)
      : Decided{std::move(given)}, target_(target), choices_(choices) {
    std::set<int> kept;
    if (decide(std::string(kWholeModule), {"kernels", std::string(kLibrary)}) == kLibrary) {
      for (size_t i = 0; i < source.operators.size(); ++i) kept.insert(static_cast<int>(i));
      graph = lower(source, kept);
    } else {
      kept = target.declined(source);
      decide_merges();
      graph = rewritten(kept);
      kept.merge(declined_recurrences());
      kept.merge(declined_sorts_and_loops());
      decline_updates(kept);
      const std::map<int, std::string> strategies = decide_strategies();

      for (const auto& [position, strategy] : strategies) {
        if (strategy == kLibrary) kept.insert(position);
      }
      if (!kept.empty()) graph = rewritten(kept);
      graph = apply_strategies(graph, target, strategies);
      if (target.traits.stores_in_place) place_updates();
      if (source.arguments_move && target.traits.has_threads) graph = with_siblings_joined(graph);
    }
    verify(graph);
    const auto recomputes = [&](const Recomputable& choice) {
      std::vector<std::string> options{"store", "recompute"};
      if (choice.looks_cheaper) std::swap(options[0], options[1]);
      return decide(operator_name(source, graph[choice.node]) + ".output", options) == "recompute";
    };
    plan = fuse(graph, target, recomputes, frozen_nodes(source, graph));
    if (target.traits.fuses_horizontally) plan = with_riders(graph, with_sequels(graph, std::move(plan), target));
    graph = with_fewer_roundings(std::move(graph), plan);
    if (target.traits.replays_launches && can_replay(source, graph, plan) && may_gain_by_replay()) {
      std::vector<std::string> options{"direct", "graph"};
      if (favours_replay()) std::swap(options[0], options[1]);
      is_replayed = decide(std::string(kLaunches), options) == "graph";
      is_overlapped =
          target.traits.overlaps_launches && options[0] == "graph" && decide("overlap", {"on", "off"}) == "on";
    }
  }

 private:
  /// A graph copies in the arguments that move. The tuner moves only small ones, and so would not see that cost.
  bool may_gain_by_replay() const { return argument_bytes() <= kMostReplayedBytes || favours_replay(); }

  int64_t argument_bytes() const {
    int64_t bytes = 0;
    for (int position = 0; position < std::ssize(source.inputs); ++position) {
      const SourceInput& input = source.inputs[position];
      if (input.role == InputRole::Argument && std::count(source.updates.begin(), source.updates.end(), position) == 0)
        bytes += typical(element_count(input.tensor.shape)) * byte_size(input.tensor.dtype);
    }
    return bytes;
  }

  bool favours_replay() const {
    int64_t bytes = argument_bytes();
    for (const NodeId output : std::span(graph.outputs).first(graph.outputs.size() - source.updates.size()))
      bytes += typical(element_count(graph[output].shape)) * byte_size(graph[output].dtype);
    const double copying = 2 * static_cast<double>(bytes) / target_.chip.memory_bytes_per_s;
    return plan.kernels.size() >= kFewestFavouringReplay &&
           copying < kReplaySecondsPerKernel * static_cast<double>(plan.kernels.size());
  }

  /// Merged weights are a copy, which is free only if they are frozen. A pair is better off as twins.
  void decide_merges() {
    for (ParallelLayers& group : parallel_layers(source)) {
      const SourceOperator& first = source.operators[group.layers[0]];
      std::vector<std::string> options{"apart", "merged"};
      if (source.is_frozen && group.layers.size() > 2 && first.target == "aten.linear.default")
        std::swap(options[0], options[1]);
      if (decide(first.name + ".parallel", options) == "merged") merged_.push_back(std::move(group));
    }
  }

  /// The recurrent operators that are left to the library.
  std::set<int> declined_recurrences() {
    std::set<int> declined;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (!graph[id].is<Recur>()) continue;
      std::vector<std::string> options{"looped", std::string(kLibrary)};
      const bool loops = target_.traits.loops_recurrences;
      if (loops && target_.recurrence_seconds(graph, id) >= library_seconds(graph, id))
        std::swap(options[0], options[1]);
      if (!loops || decide(operator_name(source, graph[id]) + ".steps", options) == kLibrary)
        declined.insert(graph[id].source);
    }
    return declined;
  }

  /// A loop that is declined is unrolled.
  std::set<int> declined_sorts_and_loops() {
    std::set<int> declined;
    std::map<int, int> merges;
    for (const Node& node : graph.nodes) merges[node.source] += node.is<Sort>() && node.as<Sort>()->run > 1 ? 1 : 0;
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      if (node.is<Iterate>() && !(target_.traits.loops_recurrences && fits_one_kernel(graph, id)))
        declined.insert(node.source);
      if (!node.is<Sort>()) continue;
      std::vector<std::string> options{"keys", std::string(kLibrary)};
      // PyTorch's radix sort takes less time than two merges.
      if (merges[node.source] > 1) std::swap(options[0], options[1]);
      if (!target_.traits.has_threads || decide(operator_name(source, node) + ".sort", options) == kLibrary)
        declined.insert(node.source);
    }
    return declined;
  }

  /// Leaves to the library what the target cannot write, what is computed only once, and what must have its order.
  void decline_updates(std::set<int>& kept) {
    while (true) {
      const size_t before = kept.size();
      const std::vector<bool> frozen = frozen_nodes(source, graph);
      for (NodeId id = 0; id < graph.size(); ++id) {
        if (!graph[id].is<Update>()) continue;
        const bool needs_order =
            depends_on_order(graph, graph[id]) &&
            (source.is_deterministic || decide("scatters", {"unordered", std::string(kLibrary)}) == kLibrary);
        if (!target_.traits.stores_in_place || frozen[id] || needs_order) kept.insert(graph[id].source);
      }
      if (kept.size() == before) return;
      graph = rewritten(kept);
    }
  }

  void place_updates() {
    const auto is_unordered = [&](const Node& node) { return node.is<Update>() && depends_on_order(graph, node); };
    if (std::any_of(graph.nodes.begin(), graph.nodes.end(), is_unordered)) {
      source.names.emplace_back("check_order_is_free");
      source.checks.push_back(source.names.back() + "()");
    }
    graph = with_updates_in_place(graph, source);
  }

  Graph rewritten(const std::set<int>& kept) {
    const TargetTraits& traits = target_.traits;
    const Lowering of_target = [&](const Call& call) { return target_.lowered(call); };
    const auto lowered = [&](bool keeps_joins) {
      return with_worthwhile_updates(lower(source, kept, merged_, keeps_joins, of_target), source,
                                     traits.stores_in_place);
    };
    Graph plain = with_worthwhile_joins(lowered(traits.stores_in_place));
    if (has_joins(plain) && decide("joins", {"placed", "fused"}) == "fused") plain = lowered(false);
    plain = rewrite(std::move(plain), traits.has_float64);
    if (traits.has_float64 && target_.chip.has_fast_float64()) plain = widen_exponents(plain);
    if (traits.chooses_layouts && has_chained_convolutions(plain) && decide("channels", {"last", "first"}) == "last")
      plain = with_channels_last(plain);
    else if (traits.chooses_layouts && source.arguments_move)
      plain = with_operands_orders(plain);
    plain = with_joins_in_place(plain);
    if (!traits.fuses_attention) return plain;
    plain = with_attention(plain, [&](const Node& node) {
      return decide(operator_name(source, node) + ".scores", {"fused", "stored"}) == "fused";
    });
    const std::set<NodeId> biases = gathered_biases(plain, target_.chip.l2_bytes / 2);
    if (!traits.has_threads || biases.empty() || decide("biases", {"stored", "gathered"}) != "stored") return plain;
    return with_stored_biases(plain, biases);
  }

  std::string decide(const std::string& name, const std::vector<std::string>& options) {
    const auto known =
        std::find_if(decisions.begin(), decisions.end(), [&](const Decision& it) { return it.name == name; });
    if (known != decisions.end()) return known->chosen;
    const auto given = choices_.decisions.find(name);
    const bool applies =
        given != choices_.decisions.end() && std::count(options.begin(), options.end(), given->second) > 0;
    return decisions.emplace_back(Decision{name, options, applies ? given->second : options[0]}).chosen;
  }

  std::map<int, std::string> decide_strategies() {
    const auto contractions = std::count_if(graph.nodes.begin(), graph.nodes.end(), is_contraction);
    std::map<int, std::string> strategies;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (!graph[id].is<Contract>() || graph[id].as<Contract>()->anchor == Anchor::Scores) continue;
      std::vector<std::string> options = graph[id].as<Contract>()->anchor == Anchor::Attention
                                             ? std::vector<std::string>{"fused"}
                                             : target_.strategies(graph, id, contractions);
      options.emplace_back(kLibrary);
      strategies[graph[id].source] = decide(operator_name(source, graph[id]), options);
    }
    return strategies;
  }

  const TargetMachine& target_;
  const Choices& choices_;
  std::vector<ParallelLayers> merged_;
};

}  // namespace

Decided decide_module(SourceGraph source, const TargetMachine& target, const Choices& choices) {
  Decider decider(std::move(source), target, choices);
  return std::move(static_cast<Decided&>(decider));
}

}  // namespace kw
