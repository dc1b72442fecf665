#include "compiler/targets/cuda/cuda_machine.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "compiler/anchors/contraction/strategy.h"
#include "compiler/space/gathered.h"
#include "compiler/targets/cuda/cuda.h"
#include "compiler/targets/cuda/sm90/choice.h"
#include "compiler/targets/cuda/sm90/fused_attention.h"
#include "compiler/targets/cuda/sm90/line_layout.h"
#include "compiler/targets/cuda/sm90/matmul_layout.h"
#include "compiler/targets/cuda/sm90/recurrence.h"
#include "compiler/targets/triton/triton_machine.h"

namespace kw {

namespace {

constexpr int kHopper = 90;
constexpr double kMostInstructionsBesideStores = 25;
constexpr int64_t kLongestShortSum = 1024;
/// A contraction that a template finishes sooner than this is left to Triton unless a tuner finds otherwise.
constexpr double kShortestFavouredTemplate = 20e-6;
constexpr double kShortestFavouredLaunch = 6e-6;  ///< of one that needs no packing
/// Triton's kernels for as few rows as this overlap their launches.
constexpr int64_t kFewRows = 64;
/// Among this many contractions, so is only a float32 one of fewer products than this.
constexpr size_t kManyContractions = 5;
constexpr double kFewestSplitProducts = 3e8;

TargetTraits traits_for(const Chip& chip, CudaUse use) {
  TargetTraits traits = gpu_traits(chip);
  traits.fuses_horizontally = use == CudaUse::WhereFaster;
  return traits;
}

class CudaMachine : public TritonMachine {
 public:
  CudaMachine(const Chip& on, CudaUse use)
      : TritonMachine(on, traits_for(on, use)), wants_all_(use == CudaUse::Everywhere) {}

  Results lowered(const Call& call) const override { return sm90::lower_fused_attention(call, chip); }

  std::optional<std::string> refusal(const Graph& graph, const Kernel& kernel) const override {
    const Space& space = kernel.space;
    const Anchor anchor = template_anchor(graph, space);
    if (anchor == Anchor::Tiles) return std::nullopt;
    const char* misfit = computed<Reduce>(graph, space).empty()
                             ? "its template could no longer read its operands"
                             : "its template's threads would not hold what is reduced";
    if (anchor == Anchor::MatmulTemplate) {
      const std::optional<sm90::MatmulLayout> layout = sm90::matmul_layout(graph, space);
      if (!layout) return misfit;
      // What is stored in any case costs a second kernel only its reading.
      if (!kernel.side_outputs.empty() && layout->shape.instructions > kMostInstructionsBesideStores &&
          layout->shape.depth <= kLongestShortSum) {
        return "its template's few threads would take longer over this than a kernel of its own";
      }
      return std::nullopt;
    }
    const std::optional<sm90::LineLayout> layout = sm90::line_layout(graph, space);
    if (!layout) return misfit;
    if (sm90::line_cuts(graph, space, *layout, chip).empty())
      return "its template would no longer fit in shared memory";
    return std::nullopt;
  }

  std::vector<std::string> strategies(const Graph& graph, NodeId id, size_t contractions) const override {
    std::vector<std::string> options = TritonMachine::strategies(graph, id, contractions);
    const std::optional<sm90::TemplateChoice> choice = sm90::template_choice(graph, id, chip);
    if (!choice || chooses_matrices(graph, graph[id])) return options;
    if (wants_all_) options.clear();
    // Among many launches, which a CUDA graph replays, a template's own launch and its packing cost less.
    const bool splits = is_full_float32(graph, graph[id]);
    const bool is_one_launch =
        choice->anchor == Anchor::MatmulTemplate && !choice->lays_out && sides_alone(graph, id).rows > kFewRows;
    const bool is_long =
        choice->seconds > (is_one_launch ? kShortestFavouredLaunch : kShortestFavouredTemplate) ||
        (splits && contractions >= kManyContractions && sides_alone(graph, id).products() > kFewestSplitProducts);
    const bool is_pointwise_convolution = graph[id].shape.size() >= 4 && graph[graph[id].operands[1]].shape.size() > 2;
    const bool is_favourite =
        options.empty() ||
        (choice->anchor == Anchor::MatmulTemplate && is_long && !choice->wants_slices && !needs_tiles(graph, id) &&
         options[0] != "arranged" && (splits || options[0] != "direct" || !is_pointwise_convolution));
    options.emplace(options.begin() + (is_favourite ? 0 : 1), kCudaStrategy);
    return options;
  }

  std::optional<NodeId> with_own_strategy(const Graph& graph, NodeId contraction, const std::string& strategy,
                                          Builder& builder, const Node& node) const override {
    if (strategy != kCudaStrategy) return std::nullopt;
    const std::optional<sm90::TemplateChoice> choice = sm90::template_choice(graph, contraction, chip);
    return choice ? std::optional(sm90::for_template(builder, node, *choice)) : std::nullopt;
  }

  double recurrence_seconds(const Graph& graph, NodeId recurrence) const override {
    double seconds = TritonMachine::recurrence_seconds(graph, recurrence);
    for (const sm90::RecurrenceForm& form : sm90::recurrence_forms(graph, recurrence, chip))
      seconds = std::min(seconds, form.seconds);
    return seconds;
  }

  std::vector<Implementation> implementations(const Graph& graph, const Kernel& kernel, const Names& names,
                                              const std::string& step) const override {
    std::vector<Implementation> own;
    bool is_favourite = false;
    for (const CudaSchedule& schedule : cuda_schedules(graph, kernel, names, chip, wants_all_)) {
      is_favourite |= schedule.is_favourite;
      own.push_back({schedule.name, schedule.estimated_seconds, [&, schedule, step](bool with_fallback) {
                       return launches_of(graph, kernel, schedule.write(step + "_kernel"), names, *this, with_fallback);
                     }});
    }
    if (!own.empty() && (wants_all_ || template_anchor(graph, kernel.space) != Anchor::Tiles)) return own;
    std::vector<Implementation> all = TritonMachine::implementations(graph, kernel, names, step);
    const bool is_recurrence = graph[kernel.root].is<Recur>();
    all.insert(all.begin() + (is_recurrence || is_favourite ? 0 : 1), own.begin(), own.end());
    if (is_recurrence) {
      std::stable_sort(all.begin(), all.end(), [](const Implementation& a, const Implementation& b) {
        return a.estimated_seconds < b.estimated_seconds;
      });
    }
    return all;
  }

 private:
  bool wants_all_;
};

}  // namespace

bool has_templates(const Chip& chip) { return chip.capability == kHopper; }

std::unique_ptr<TargetMachine> cuda_machine(const Chip& chip, CudaUse use) {
  if (!has_templates(chip)) {
    throw UserError(fmt::format(
        "the cuda target is for Hopper GPUs, and not the {}: add --chip h100, or use --target triton", chip.name));
  }
  return std::make_unique<CudaMachine>(chip, use);
}

}  // namespace kw
