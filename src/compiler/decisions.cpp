#include "compiler/decisions.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "compiler/anchors/attention/attention.h"
#include "compiler/anchors/contraction/strategy.h"
#include "compiler/anchors/recurrence/recurrence.h"
#include "compiler/fuse/frozen.h"
#include "compiler/fuse/joins.h"
#include "compiler/fuse/layouts.h"
#include "compiler/fuse/riders.h"
#include "compiler/host/forward.h"
#include "compiler/host/naming.h"
#include "compiler/lower/lower.h"
#include "compiler/rewrite/rewrite.h"
#include "compiler/rewrite/widen_exponents.h"
#include "compiler/targets/ascend/npu_schedules.h"
#include "compiler/targets/cuda/hopper.h"

namespace kw {

namespace {

constexpr int kHopper = 90;
constexpr int kFirstWithFp8 = 89;
/// A contraction that a template finishes sooner than this is left to Triton unless a tuner finds otherwise.
constexpr double kShortestFavouredTemplate = 20e-6;
/// Among this many contractions, so is only a float32 one of fewer products than this.
constexpr size_t kManyContractions = 5;
constexpr double kFewestSplitProducts = 3e8;
/// From this many kernels, a CUDA graph is the favourite if its copies take less than this for each.
constexpr size_t kFewestFavouringReplay = 10;
constexpr double kReplaySecondsPerKernel = 5e-6;

/// The operators that touch FP8, which GPUs before Ada, and other chips, have no instructions for.
std::set<int> fp8_operators(const Graph& graph) {
  std::set<int> found;
  const auto is_fp8 = [&](NodeId id) { return graph[id].dtype == DType::Float8; };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.source >= 0 && (is_fp8(id) || std::any_of(node.operands.begin(), node.operands.end(), is_fp8)))
      found.insert(node.source);
  }
  return found;
}

class Decider : public Decided {
 public:
  Decider(SourceGraph given, const Chip& chip, const Choices& choices)
      : Decided{std::move(given)}, chip_(chip), choices_(choices) {
    may_use_cuda = chip.capability == kHopper && has_fixed_gpu_kernels() &&
                   (choices.target == Target::Cuda || (choices.target == Target::Fastest && choices.is_timed));
    if (choices.target == Target::Cuda && chip.capability != kHopper)
      throw UserError(fmt::format(
          "the cuda target is for Hopper GPUs, and not the {}: add --chip h100, or use --target triton", chip.name));
    std::set<int> kept;
    if (decide(std::string(kWholeModule), {"kernels", std::string(kLibrary)}) == kLibrary) {
      for (size_t i = 0; i < source.operators.size(); ++i) kept.insert(static_cast<int>(i));
      graph = lower(source, kept);
    } else {
      if (chip.capability < kFirstWithFp8) kept.merge(fp8_operators(lower(source, kept)));
      decide_merges();
      graph = rewritten(kept);
      kept.merge(declined_recurrences());
      const std::map<int, std::string> strategies = decide_strategies();
      if (chip.npu) kept.merge(operators_beyond(*chip.npu, lower(source)));
      for (const auto& [position, strategy] : strategies) {
        if (strategy == kLibrary) kept.insert(position);
      }
      if (!kept.empty()) graph = rewritten(kept);
      graph = apply_strategies(graph, chip, strategies);
    }
    verify(graph);
    const auto recomputes = [&](const Recomputable& choice) {
      std::vector<std::string> options{"store", "recompute"};
      if (choice.looks_cheaper) std::swap(options[0], options[1]);
      return decide(operator_name(source, graph[choice.node]) + ".output", options) == "recompute";
    };
    const std::vector<bool> frozen = frozen_nodes(source, graph);
    plan = fuse(graph, chip, recomputes, frozen);
    if (has_fixed_gpu_kernels() && choices.target != Target::Cuda) plan = with_riders(graph, std::move(plan), frozen);
    if (chip.is_gpu() && can_replay(source, graph, plan)) {
      std::vector<std::string> options{"direct", "graph"};
      if (favours_replay()) std::swap(options[0], options[1]);
      is_replayed = decide(std::string(kLaunches), options) == "graph";
    }
  }

 private:
  bool has_fixed_gpu_kernels() const { return chip_.is_gpu() && !source.jax && source.sizes.empty(); }

  bool favours_replay() const {
    int64_t bytes = 0;
    for (const SourceInput& input : source.inputs) {
      if (input.role == InputRole::Argument)
        bytes += typical(element_count(input.tensor.shape)) * byte_size(input.tensor.dtype);
    }
    for (const NodeId output : graph.outputs)
      bytes += typical(element_count(graph[output].shape)) * byte_size(graph[output].dtype);
    const double copying = 2 * static_cast<double>(bytes) / chip_.memory_bytes_per_s;
    return plan.kernels.size() >= kFewestFavouringReplay &&
           copying < kReplaySecondsPerKernel * static_cast<double>(plan.kernels.size());
  }

  bool beats_library(NodeId recurrence) const {
    double seconds = recurrence_schedules(graph, recurrence, chip_)[0].estimated_seconds;
    for (const RecurrenceForm& form : recurrence_forms(graph, recurrence, chip_))
      seconds = may_use_cuda ? std::min(seconds, form.seconds) : seconds;
    return seconds < library_seconds(graph, recurrence);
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
      if (chip_.is_gpu() && !beats_library(id)) std::swap(options[0], options[1]);
      if (!chip_.is_gpu() || decide(operator_name(source, graph[id]) + ".steps", options) == kLibrary)
        declined.insert(graph[id].source);
    }
    return declined;
  }

  Graph rewritten(const std::set<int>& kept) {
    Graph plain = with_worthwhile_joins(lower(source, kept, merged_, has_fixed_gpu_kernels()));
    if (has_joins(plain) && decide("joins", {"placed", "fused"}) == "fused") plain = lower(source, kept, merged_);
    plain = rewrite(std::move(plain), !source.jax && chip_.is_gpu());
    if (source.jax || !chip_.is_gpu()) return plain;
    if (chip_.has_fast_float64()) plain = widen_exponents(plain);
    if (has_chained_convolutions(plain) && decide("channels", {"last", "first"}) == "last")
      plain = with_channels_last(plain);
    return with_attention(with_joins_in_place(plain), [&](const Node& node) {
      return decide(operator_name(source, node) + ".scores", {"fused", "stored"}) == "fused";
    });
  }

  std::vector<std::string> own_strategies(NodeId id) const {
    if (graph[id].as<Contract>()->anchor == Anchor::Attention) return {"fused"};
    std::vector<std::string> options = strategies_for(graph, id, chip_);
    const std::optional<HopperChoice> choice = may_use_cuda ? hopper_choice(graph, id, chip_) : std::nullopt;
    if (!choice) return options;
    if (choices_.target == Target::Cuda) options.clear();
    // Among many launches, which a CUDA graph replays, a template's own launch and its packing cost less.
    const bool splits = is_full_float32(graph, graph[id]);
    const bool is_long =
        choice->seconds > kShortestFavouredTemplate ||
        (splits && contractions_ >= kManyContractions && sides_alone(graph, id).products() > kFewestSplitProducts);
    const bool is_favourite = options.empty() || (choice->anchor == Anchor::HopperMatmul && is_long &&
                                                  !choice->wants_slices && options[0] != "arranged" &&
                                                  (splits || options[0] != "direct" || graph[id].shape.size() < 4));
    options.emplace(options.begin() + (is_favourite ? 0 : 1), kCudaStrategy);
    return options;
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
    contractions_ = std::count_if(graph.nodes.begin(), graph.nodes.end(), is_contraction);
    std::map<int, std::string> strategies;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (!graph[id].is<Contract>() || graph[id].as<Contract>()->anchor == Anchor::Scores) continue;
      std::vector<std::string> options = own_strategies(id);
      options.emplace_back(kLibrary);
      strategies[graph[id].source] = decide(operator_name(source, graph[id]), options);
    }
    return strategies;
  }

  const Chip& chip_;
  const Choices& choices_;
  std::vector<ParallelLayers> merged_;
  size_t contractions_ = 0;
};

}  // namespace

Decided decide_module(SourceGraph source, const Chip& chip, const Choices& choices) {
  Decider decider(std::move(source), chip, choices);
  return std::move(static_cast<Decided&>(decider));
}

}  // namespace kw
