#include "data/synth/synthesis.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/parallel.h"
#include "base/plural.h"
#include "base/text.h"
#include "data/synth/eager_cost.h"
#include "data/synth/sketch.h"
#include "data/tasks/task_text.h"

namespace kw {

namespace {

constexpr int kMostUnits = 5;
constexpr int kTriesForAUnit = 12;
constexpr int kTriesForSizes = 6;
constexpr int kHeavyOdds = 3;
constexpr size_t kGraphsAtOnce = 50;
constexpr double kMostSmallElements = 20'000;

// Estimates stay well inside the 0.05 to 5 ms that is wanted, since they are rough.
constexpr double kLeastMs = 0.15;
constexpr double kMostMs = 1;
// One sample at the real sizes is run on the CPU.
constexpr double kMostSampleElements = 2e6;
constexpr double kMostSampleFlops = 4e9;
constexpr double kMostWeights = 25e6;

constexpr double kMostFloat32Noise = 2e-6;
constexpr double kMostHalfNoise = 0.02;
constexpr double kMostHalfValue = 1e3;

/// With margins, since other draws reach further than those that were seen.
bool is_within(OperandRange range, const TaskRun& run) {
  const auto between = [&](double least, double most) { return run.least > least && run.most < most; };
  const std::array fits{
      true, run.least > 0.01, between(0.01, 0.99), between(-0.95, 0.95), run.least > 1.05, between(-8, 8), false};
  return fits.at(static_cast<size_t>(range));
}

const Phrase& any_phrase(Dice& dice) {
  static const std::vector<const Phrase*> kLots = [] {
    std::vector<const Phrase*> lots;
    for (const Phrase& phrase : vocabulary()) {
      lots.insert(lots.end(), weight_of(phrase.name()) == OperatorWeight::heavy ? kHeavyOdds : 1, &phrase);
    }
    return lots;
  }();
  return *dice.among(kLots);
}

const Pattern& any_pattern(Dice& dice) { return patterns()[dice.between(0, std::ssize(patterns()) - 1)]; }

/// A sketch, and how it runs at the small sizes.
struct Growth {
  Sketch sketch;
  TaskRun run;
};

/// Makes the task of one number.
class Grower {
 public:
  Grower(const DataContext& context, const SynthesisOptions& options, uint64_t number)
      : context_(context),
        options_(options),
        dice_(options.seed, number),
        observer_(start_observer(context.server())) {}

  GrownTask grow() {
    const int64_t units = dice_.between(1, kMostUnits);
    std::optional<Growth> growth = first_of_tries([&] { return first_unit(); });
    std::vector<std::string> outputs;
    for (int64_t unit = 1; growth && unit < units && can_go_on(growth->sketch.axes); ++unit) {
      Growth before = *growth;
      const std::string output = outputs.empty() && dice_.one_in(5) ? set_aside(before.sketch) : "";
      const std::optional<Growth> longer = first_of_tries([&] { return next_unit(before); });
      if (!longer) break;
      growth = longer;
      if (!output.empty()) outputs.push_back(output);
    }
    if (!growth) return {.fault = fault_};
    growth->sketch.outputs = outputs;
    for (int tries = 0; tries < kTriesForSizes; ++tries) {
      if (std::optional<GrownTask> grown = at_real_sizes(growth->sketch)) return *grown;
    }
    return {.fault = fault_};
  }

 private:
  static bool can_go_on(const Axes& axes) { return axes.size() >= 2 && axes.size() <= 5 && !axes[0].empty(); }

  static std::optional<Growth> first_of_tries(const std::function<std::optional<Growth>()>& attempt) {
    for (int tries = 0; tries < kTriesForAUnit; ++tries) {
      if (std::optional<Growth> growth = attempt()) return growth;
    }
    return std::nullopt;
  }

  /// Passing over a worker's end would make the tasks depend on the machine's load.
  void check_alive() const {
    if (!observer_.alive()) throw UserError("a task could not be run: " + fault_);
  }

  TaskRun screen(const Sketch& sketch, const Sizes& sizes, std::optional<double> most_noise) {
    TaskRun run = screen_task(observer_, sketch.task(sizes, options_.seed), most_noise, context_.timeout_s);
    if (!run.fault.empty()) fault_ = run.fault;
    check_alive();
    return run;
  }

  std::optional<Growth> screened(Sketch sketch) {
    const TaskRun run = screen(sketch, sketch.small_sizes(), kMostFloat32Noise);
    if (!run.fault.empty() || TracedNode{.shape = run.shape}.elements() > kMostSmallElements) return std::nullopt;
    sketch.learn_shape(run.shape);
    return Growth{sketch, run};
  }

  /// The input is made to suit it.
  std::optional<Growth> first_unit() {
    const Phrase& phrase = any_phrase(dice_);
    const Pattern* pattern = dice_.one_in(2) ? &any_pattern(dice_) : nullptr;
    const auto offset = static_cast<size_t>(dice_.between(0, std::ssize(usual_axes()) - 1));
    for (size_t i = 0; i < usual_axes().size(); ++i) {
      Sketch sketch(usual_axes()[(offset + i) % usual_axes().size()],
                    pattern != nullptr ? OperandRange::any : phrase.range);
      if (pattern != nullptr ? sketch.add(*pattern, dice_) : sketch.add(phrase, dice_)) return screened(sketch);
    }
    return std::nullopt;
  }

  std::optional<Growth> next_unit(const Growth& before) {
    const int64_t lot = dice_.between(1, 8);
    return lot == 1   ? with_residual(before)
           : lot == 2 ? with_branch(before)
                      : with_step(before, /*is_pattern=*/lot <= 4);
  }

  std::optional<Growth> with_step(const Growth& before, bool is_pattern) {
    constexpr int kMostDraws = 50;  // a misfit costs no run
    for (int draws = 0; draws < kMostDraws; ++draws) {
      Sketch sketch = before.sketch;
      const Phrase& phrase = any_phrase(dice_);
      if (is_pattern ? sketch.add(any_pattern(dice_), dice_)
                     : is_within(phrase.range, before.run) && sketch.add(phrase, dice_)) {
        return screened(sketch);
      }
    }
    return std::nullopt;
  }

  /// One after which `x` has the same shape, at any sizes.
  std::optional<Growth> with_like_step(const Growth& before, bool is_pattern) {
    const Axes& axes = before.sketch.axes;
    if (std::count(axes.begin(), axes.end(), "") > 0) return std::nullopt;
    std::optional<Growth> after = with_step(before, is_pattern);
    return after && after->sketch.axes == axes ? after : std::nullopt;
  }

  std::optional<Growth> with_residual(Growth before) {
    before.sketch.steps.emplace_back("residual = x");
    std::optional<Growth> after = with_like_step(before, dice_.one_in(2));
    if (after && dice_.one_in(2)) after = with_like_step(*after, /*is_pattern=*/false);
    if (!after) return std::nullopt;
    after->sketch.steps.emplace_back("x = x + residual");
    return screened(after->sketch);
  }

  std::optional<Growth> with_branch(const Growth& before) {
    std::optional<Growth> after = with_like_step(before, /*is_pattern=*/false);
    if (!after) return std::nullopt;
    after->sketch.steps.back().replace(0, 1, "branch");
    after = with_like_step({after->sketch, before.run}, /*is_pattern=*/false);
    if (!after) return std::nullopt;
    after->sketch.steps.emplace_back(
        dice_.among<const char*>({"x = x * branch", "x = x * torch.sigmoid(branch)", "x = x + branch",
                                  "x = torch.maximum(x, branch)", "x = torch.cat([x, branch], 1)"}));
    return screened(after->sketch);
  }

  /// Keeps `x`, or a statistic of it, to be a second output. Gives its name.
  std::string set_aside(Sketch& sketch) {
    const std::string& step =
        sketch.steps.emplace_back(dice_.among<const char*>({"features = x", "peak = torch.amax(torch.abs(x), -1)",
                                                            "spread = torch.std(x, 1)", "pooled = torch.mean(x, 1)"}));
    return step.substr(0, step.find(' '));
  }

  /// On fake tensors. Nothing if the sizes do not fit together.
  std::optional<nlohmann::json> trace(const Sketch& sketch, Sizes sizes, int64_t batch_size) {
    sizes["batch_size"] = batch_size;
    try {
      return observer_.call("trace_shapes", {{"task", sketch.task(sizes, options_.seed)}}, context_.timeout_s);
    } catch (const WorkerFailure& failure) {
      fault_ = failure.what();
      check_alive();
      return std::nullopt;
    }
  }

  std::optional<EagerCost> cost_of(const Sketch& sketch, const Sizes& sizes, int64_t batch_size) {
    const std::optional<nlohmann::json> traced = trace(sketch, sizes, batch_size);
    return traced ? std::optional(eager_cost_of(nodes_in(traced->at("nodes")))) : std::nullopt;
  }

  /// Whether two samples at the real sizes give an answer worth judging. Makes some sketches half precision.
  bool settle_precision(Sketch& sketch, const Sizes& sizes) {
    const TaskRun run = screen(sketch, sizes, std::nullopt);
    // A mean over the whole batch varies less than that over two samples.
    if (!run.fault.empty() || run.change < 1e-3) return false;
    if (dice_.one_in(2) || run.shape.empty() || run.change < 0.1 || std::max(-run.least, run.most) > kMostHalfValue)
      return true;
    sketch.half_type = dice_.one_in(3) ? "float16" : "bfloat16";
    if (!screen(sketch, sketch.small_sizes(), kMostHalfNoise).fault.empty()) sketch.half_type.clear();
    return true;
  }

  /// The batch size at which eager takes about `ms`: usually a power of two, else ragged.
  std::optional<int64_t> batch_size_for(const Sketch& sketch, const Sizes& sizes, double ms) {
    int64_t batch_size = 4;
    // Launches and weights cost the same at any batch size, so it is reached in steps.
    for (int step = 0; step < 5; ++step) {
      const std::optional<EagerCost> cost = cost_of(sketch, sizes, batch_size);
      if (!cost) return std::nullopt;
      if (cost->ms > 0.6 * ms && cost->ms < 1.5 * ms) break;
      const double factor = cost->ms < ms / 4 ? 2 * ms / cost->ms : ms / cost->ms;
      batch_size = std::clamp<int64_t>(std::llround(static_cast<double>(batch_size) * factor), 2, 1 << 18);
    }
    return dice_.one_in(3) ? batch_size : std::bit_floor<uint64_t>(batch_size * 3 / 2);
  }

  std::optional<GrownTask> at_real_sizes(Sketch sketch) {
    Sizes sizes = sketch.real_sizes(dice_);
    const std::optional<EagerCost> two = cost_of(sketch, sizes, 2);
    if (!two || two->most_elements > 2 * kMostSampleElements || two->flops > 2 * kMostSampleFlops ||
        two->weights > kMostWeights || two->flops == 0 || !settle_precision(sketch, sizes)) {
      return std::nullopt;
    }
    const double wanted_ms = kLeastMs * std::pow(kMostMs / kLeastMs, static_cast<double>(dice_.between(0, 100)) / 100);
    const std::optional<int64_t> batch_size =
        options_.batch_size ? *options_.batch_size : batch_size_for(sketch, sizes, wanted_ms);
    const std::optional<nlohmann::json> traced = batch_size ? trace(sketch, sizes, *batch_size) : std::nullopt;
    if (!batch_size || !traced) return std::nullopt;
    const EagerCost cost = eager_cost_of(nodes_in(traced->at("nodes")));
    const double ms = cost.ms;
    if (!options_.batch_size && (ms < kLeastMs / 1.5 || ms > kMostMs * 1.5)) return std::nullopt;
    if (options_.is_small) sizes = sketch.small_sizes();
    if (!options_.is_small || options_.batch_size) sizes["batch_size"] = *batch_size;
    Task task = sketch.task(sizes, options_.seed);
    sketch.words.resize(std::min<size_t>(3, sketch.words.size()));
    task.source.name = join(sketch.words, "_") + ".py";
    const TaskFacts facts = facts_of_trace(*traced);
    return GrownTask{
        {task, difficulty_of(operators_in(task.source.text)), sketch.small_sizes(), ms, room_of(cost, facts.bytes)},
        facts};
  }

  const DataContext& context_;
  const SynthesisOptions& options_;
  Dice dice_;
  Worker observer_;
  std::string fault_;
};

}  // namespace

GrownTask grow_task(const DataContext& context, const SynthesisOptions& options, uint64_t number) {
  return Grower(context, options, number).grow();
}

std::vector<SynthesisedTask> synthesise(const DataContext& context, const SynthesisOptions& options) {
  const auto count = static_cast<size_t>(options.count);
  std::vector<SynthesisedTask> tasks;
  std::set<std::string> outlines{""};
  size_t barren = 0;
  for (uint64_t tried = 0; tasks.size() < count;) {
    std::vector<GrownTask> batch(std::min(kGraphsAtOnce, count - tasks.size()));
    parallel_for(batch.size(), context.jobs, [&](size_t i) { batch[i] = grow_task(context, options, tried + i); });
    tried += batch.size();
    for (GrownTask& grown : batch) {
      if (!outlines.insert(grown.facts.outline).second) {
        if (++barren == kMostBarrenGraphs) throw UserError("no graph passes the screening: " + grown.fault);
        continue;
      }
      barren = 0;
      Source& source = grown.made.task.source;
      source.name = fmt::format("{}_{}", tasks.size() + 1, source.name);
      context.archive.add_task({source.name, source.text, "", {.is_synthetic = true}});
      tasks.push_back(std::move(grown.made));
    }
    context.progress(fmt::format("{} of {}, from {}", tasks.size(), counted(count, "task"), counted(tried, "graph")));
  }
  return tasks;
}

}  // namespace kw
