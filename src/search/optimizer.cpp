#include "search/optimizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "base/wall_clock.h"
#include "compiler/targets/pallas/pallas_machine.h"
#include "search/capture.h"
#include "search/training.h"
#include "search/tuning/precision.h"

namespace kw {

namespace {

/// Its speed over what the user has already, if it is slower: clearly, or by much. A busy host widens a short call's
/// interval until it decides nothing.
std::optional<double> loss_in(const Verdict& verdict, const Task& task) {
  if (!verdict.candidate || !verdict.reference) return std::nullopt;
  const auto jitted = verdict.peers.find(std::string(name_of(Peer::compile)));
  const Timing& given = is_jax(task) && jitted != verdict.peers.end() ? jitted->second : *verdict.reference;
  const double speed = given.ms / verdict.candidate->ms;
  const bool loses = given.interval_ms.high / verdict.candidate->interval_ms.low < 0.98 || speed < 0.95;
  return loses ? std::optional(speed) : std::nullopt;
}

double thread_ms() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) * 1e3 + static_cast<double>(now.tv_nsec) * 1e-6;
}

}  // namespace

bool blames_candidate(Status status) {
  return status != Status::pass && status != Status::bad_task && status != Status::unsupported;
}

Verdict capture_verdict(const Task& task, const WorkerFailure& failure) {
  const bool task_at_fault = failure.is_task_error || failure.kind != WorkerFailure::Kind::raised;
  return {.status = task_at_fault ? Status::bad_task : Status::unsupported,
          .message = failure.is_task_error
                         ? failure.what()
                         : fmt::format("{} could not be captured: {}", task.source.name, failure.what())};
}

class Optimizer::Run {
 public:
  Run(Optimizer& owner, const Task& task, const OptimizeOptions& options)
      : owner_(owner), task_(task), options_(options) {
    ++owner_.runs_;
  }
  ~Run() { --owner_.runs_; }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  Optimized run() {
    try {
      const std::jthread starting([&] {
        if (is_alone() && !options_.is_repeatable && !is_jax(task_)) start_timer(owner_.workshop_, task_);
      });
      phase("capture", [&] { captured_ = capture(owner_.server_, task_, options_.judge.timeout_s, options_.capture); });
    } catch (const WorkerFailure& failure) {
      result_.verdict = capture_verdict(task_, failure);
      return std::move(result_);
    }
    const Machine& machine = owner_.server_.machine();
    chip_ = &chip_for(options_.chip, machine);
    if (!machine.gpu.empty() || options_.tune_in_interpreter) {
      device_ =
          fmt::format("{}, torch {}, triton {}{}", machine.gpu.empty() ? "interpreter" : machine.gpu, machine.torch,
                      machine.triton, task_.precision == TaskPrecision::tf32 ? ", tf32 allowed" : "");
    }
    if (captured_.graph.jax && !device_.empty()) {
      const bool can_time = !chip_->tpu && (machine.jax_has_cuda || machine.gpu.empty());
      device_ = can_time ? device_ + ", jax " + machine.jax : "";
    }
    settle_precision();
    std::vector<Choices> ranking;
    try {
      ranking = rank();
    } catch (const InternalError& error) {
      warn(fmt::format("the compiler failed, so the module is left to the library: {}", error.what()));
    }
    phase("judge", [&] { judge_in_turn(ranking); });
    return std::move(result_);
  }

 private:
  void phase(const std::string& name, const std::function<void()>& work) {
    options_.progress(name);
    const WallClock clock;
    work();
    result_.seconds[name] = clock.seconds();
  }

  /// Then workers are started before they are needed. Among other runs, they would only hold device memory.
  bool is_alone() const { return owner_.runs_ == 1 && !owner_.server_.machine().gpu.empty(); }

  void warn(const std::string& message) {
    result_.warnings.push_back(message);
    options_.progress("warning: " + message);
  }

  Choices targeted(Choices choices) const {
    choices.target = options_.target;
    choices.is_timed = !owner_.server_.machine().gpu.empty();
    settle_back_end(choices, task_, *chip_, owner_.server_.machine());
    return choices;
  }

  /// Where a product could run on either of Pallas's back ends, both are tried.
  Compilation compiled(Choices choices) const {
    const std::optional<Decision> back_end = settle_back_end(choices, task_, *chip_, owner_.server_.machine());
    Compilation compilation = compile(captured_.graph, *chip_, targeted(choices));
    const bool has_product =
        std::ranges::any_of(compilation.uses, [](const StepUse& it) { return !it.decision.empty(); });
    if (back_end && back_end->options.size() > 1 && back_end->options[0] == kMosaicGpu && has_product)
      compilation.decisions.push_back(*back_end);
    return compilation;
  }

  void settle_precision() {
    if (!device_.empty()) {
      phase("precision", [&] {
        observe_precision(captured_.graph, captured_.permission, task_, owner_.workshop_, owner_.cache_, device_);
      });
    } else if (task_.precision == TaskPrecision::tf32) {
      assume_tf32(captured_.graph);
    }
    for (const SourceOperator& op : captured_.graph.operators) {
      if (op.precision != Precision::Float32) result_.precisions[op.name] = name_of(op.precision);
    }
  }

  /// The plans of our own that beat the library, the best first.
  std::vector<Choices> rank() {
    const SourceGraph& graph = captured_.graph;
    const SearchSpace space{[&](const Choices& choices) { return compiled(choices); },
                            [&](const Choices& choices, const std::vector<Step>& steps) {
                              return step_sources(graph, *chip_, targeted(choices), steps);
                            }};
    if (device_.empty() || options_.is_repeatable) {
      space.compile({});
      return {Choices{}};
    }
    const TuningJob job{task_.source.name, device_, options_.limits, options_.progress,
                        [&](const std::string& message) { warn(message); }};
    if (is_alone()) owner_.judge_.expect_tuned_candidate(task_, options_.judge);
    DeviceTimer timer(owner_.workshop_, task_, graph, *chip_);
    phase("tune", [&] { result_.variants = tune(space, timer, owner_.cache_, job); });
    return worth_judging(result_.variants);
  }

  /// With a `source`, that stands in for the plan's own.
  void judge(const Choices& choices, const std::string& source = "") {
    const double start_ms = thread_ms();
    parse_source_graph(captured_.json);
    result_.compilation = compiled(choices);
    if (!result_.graph_to_source_ms) result_.graph_to_source_ms = thread_ms() - start_ms;
    if (!source.empty()) result_.compilation->source = source;
    JudgeOptions options = options_.judge;
    options.allow_library = true;
    options.chip = options_.chip;
    options.uses_tuners_cache = !result_.variants.empty() && !options.profile;  // NVRTC reports only as it compiles
    // Reused workers have their contexts already.
    std::unique_lock turn(owner_.judging_, std::defer_lock);
    if (!owner_.server_.reuses_workers()) turn.lock();
    result_.verdict = owner_.judge_.judge(task_, {"model_new.py", result_.compilation->source}, options);
    if (result_.verdict.status == Status::pass && !options_.capture.is_lean) judge_other_sizes(options);
  }

  /// A failure at any size becomes the verdict. The times stay the example's.
  void judge_other_sizes(JudgeOptions options) {
    options.peers.clear();
    options.profile = false;
    options.timing_s = 0;
    Task resized = task_;
    for (const std::vector<FixedShape>& shapes : captured_.other_shapes) {
      resized.input_shapes = shapes;
      const std::string sizes =
          join(shapes, ", ", [](const FixedShape& shape) { return "[" + join_numbers(shape) + "]"; });
      Verdict verdict = owner_.judge_.judge(resized, {"model_new.py", result_.compilation->source}, options);
      if (blames_candidate(verdict.status)) {
        verdict.message = fmt::format("with inputs of {}: {}", sizes, verdict.message);
        result_.verdict = std::move(verdict);
        return;
      }
      result_.verdict.notes.push_back(verdict.status == Status::pass
                                          ? "also passes with inputs of " + sizes
                                          : fmt::format("not checked with inputs of {}: {}", sizes, verdict.message));
    }
  }

  void judge_in_turn(const std::vector<Choices>& ranking) {
    for (const Choices& choices : ranking) {
      judge(choices);
      const Verdict& verdict = result_.verdict;
      const std::string plan = describe_decisions(*result_.compilation);
      if (blames_candidate(verdict.status)) {
        result_.rejections.push_back({*result_.compilation, verdict});
        warn(fmt::format("THE JUDGE REJECTED THE COMPILER'S OUTPUT ({}), which is a bug in Kernelwright: {}: {}", plan,
                         name_of(verdict.status), verdict.message));
        continue;
      }
      const std::optional<double> speed = loss_in(verdict, task_);
      if (options_.is_repeatable || !speed) return;
      warn(fmt::format("the judge timed {} at {:.2f}x {}, so the library stays", plan, *speed,
                       is_jax(task_) ? "JAX" : "eager"));
      break;
    }
    // The captured operators, called one by one, can be much slower than the module that they were traced from.
    const Choices library{.decisions = {{std::string(kWholeModule), "library"}}};
    judge(library, captured_.itself);
    if (blames_candidate(result_.verdict.status) && !captured_.itself.empty()) judge(library);
  }

  Optimizer& owner_;
  const Task& task_;
  const OptimizeOptions& options_;
  Capture captured_;
  const Chip* chip_ = nullptr;
  std::string device_;  ///< empty if nothing can be timed
  Optimized result_;
};

Optimized Optimizer::optimize(const Task& task, const OptimizeOptions& options) {
  if (task.is_training) return optimize_training(*this, server_, judge_, task, options);
  return Run(*this, task, options).run();
}

}  // namespace kw
