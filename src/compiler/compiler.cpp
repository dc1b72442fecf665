#include "compiler/compiler.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "compiler/emit/cuda.h"
#include "compiler/emit/host.h"
#include "compiler/emit/pallas_file.h"
#include "compiler/emit/pallas_step.h"
#include "compiler/lower/any_size.h"
#include "compiler/lower/freezing.h"
#include "compiler/lower/lower.h"
#include "compiler/pallas.h"
#include "compiler/plan/attention.h"
#include "compiler/plan/frozen.h"
#include "compiler/plan/hopper.h"
#include "compiler/plan/joins.h"
#include "compiler/plan/layouts.h"
#include "compiler/plan/npu_schedules.h"
#include "compiler/plan/recurrence.h"
#include "compiler/plan/riders.h"
#include "compiler/plan/strategy.h"
#include "compiler/rewrite/rewrite.h"
#include "compiler/rewrite/widen_exponents.h"

namespace kw {

namespace {

constexpr std::string_view kLibrary = "library";
constexpr int kHopper = 90;
constexpr int kFirstWithFp8 = 89;
/// A contraction that a template finishes sooner than this is left to Triton unless a tuner finds otherwise.
constexpr double kShortestFavouredTemplate = 20e-6;

constexpr double kFewestSplitProducts = 3e8;
/// From this many kernels, a CUDA graph is the favourite if it copies its inputs and results in less than this for
/// each.
constexpr size_t kFewestFavouringReplay = 10;
constexpr double kReplaySecondsPerKernel = 5e-6;

/// Stand-ins start from the first of these. They are too long for a tile, so no plan counts on a row being short.
constexpr std::array<int64_t, 4> kLeastStandIns{1409, 1453, 1511, 1567};

std::vector<int64_t> example_values(const std::vector<std::string>& names) {
  std::vector<int64_t> values;
  for (const std::string& name : names) values.push_back(typical(SizeScope::current()->stand_in_for(name, 1)));
  return values;
}

/// Tile programs have no names in them, so equal ones on the same arguments are the same work.
std::string key_of(const Launches& all) {
  std::vector<tile::Buffer> arguments = all.inputs;
  arguments.insert(arguments.end(), all.outputs.begin(), all.outputs.end());
  const auto position = [&](const tile::Buffer& buffer) {
    const auto same = [&](const tile::Buffer& argument) { return argument.name == buffer.name; };
    return std::to_string(std::find_if(arguments.begin(), arguments.end(), same) - arguments.begin());
  };
  const std::string cuda = all.cuda ? all.cuda->kernel.source + join(all.cuda->arguments, ",") : "";
  const std::string sizes = join_numbers(example_values(sizes_of(all)));
  return digest(cuda + sizes + join(all.launches, "", [&](const Launch& launch) {
                  return tile::to_string(launch.program) + join(launch.program.buffers, ",", position);
                }));
}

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

/// One of a kernel's schedules, in any language.
struct Way {
  std::string name;
  double estimated_seconds = 0;
  std::function<Launches(bool with_fallback)> launches;
};

/// A module taken as far as its kernels, for one set of decisions.
class Planned {
 public:
  /// `kept` are the positions of operators that must be left to the library.
  Planned(SourceGraph given, const Chip& chip, const Choices& choices, std::set<int> kept)
      : source(std::move(given)), chip_(chip), choices_(choices) {
    if (source.jax) pallas = dialect_of(source, chip);
    if (choices.target == Target::Cuda && chip.capability != kHopper)
      throw UserError(fmt::format(
          "the cuda target is for Hopper GPUs, and not the {}: add --chip h100, or use --target triton", chip.name));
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
    naming = name_plan(source, graph, plan);
  }

  std::string code(size_t kernel, const Launches& all) const {
    if (pallas) return pallas_step_code(all, naming.steps[kernel], naming.purposes[kernel], *pallas);
    return step_code(all, naming.steps[kernel], naming.purposes[kernel], chip_);
  }

  /// The favourite first.
  std::vector<Way> ways(size_t position) const {
    const Kernel& kernel = plan.kernels[position];
    std::vector<Way> cuda;
    const bool wants_cuda = choices_.target == Target::Cuda;
    if (may_use_cuda()) {
      for (const CudaSchedule& schedule : cuda_schedules(graph, kernel, naming.names, chip_, wants_cuda)) {
        cuda.push_back({schedule.name, schedule.estimated_seconds, [=, this, &kernel](bool with_fallback) {
                          return launches_of(graph, kernel, schedule.write(naming.steps[position] + "_kernel"),
                                             naming.names, chip_, with_fallback);
                        }});
      }
    }
    if (!cuda.empty() && (wants_cuda || hopper_anchor(graph, kernel.space) != Anchor::Tiles)) return cuda;
    if (graph[kernel.root].is<Recur>()) return recurrent_ways(kernel, std::move(cuda));
    std::vector<Way> all;
    for (Schedule& schedule : schedules_for(graph, kernel, kernel.space, chip_)) {
      schedule.is_row_major |= pallas.has_value();
      all.push_back({to_string(schedule), schedule.estimated_seconds, [=, this, &kernel](bool with_fallback) {
                       return launches_of(graph, kernel, schedule, naming.names, chip_, with_fallback);
                     }});
    }
    all.insert(all.begin() + (find_attention(graph, kernel.space) ? 0 : 1), cuda.begin(), cuda.end());
    return all;
  }

  /// CUDA C++ has names in it, so the key of a step that starts with it comes from writing it under plain ones.
  std::string key(size_t position, const Launches& favourite) const {
    if (!favourite.cuda) return key_of(favourite);
    const Kernel& kernel = plan.kernels[position];
    Names plain{std::vector<std::string>(graph.size()), std::vector<std::string>(graph.size())};
    int count = 0;
    for (const std::vector<NodeId>& tensors : {tensors_read(graph, kernel), tensors_written(graph, kernel)}) {
      for (const NodeId tensor : tensors) plain.tensors[tensor] = fmt::format("tensor_{}", count++);
    }
    return key_of(launches_of(graph, kernel, cuda_schedules(graph, kernel, plain, chip_, true)[0].write("kernel"),
                              plain, chip_, true));
  }

  SourceGraph source;
  Graph graph;
  Plan plan;
  bool is_replayed = false;
  Naming naming;
  std::vector<Decision> decisions;
  std::optional<PallasDialect> pallas;

 private:
  bool has_fixed_gpu_kernels() const { return chip_.is_gpu() && !pallas && source.sizes.empty(); }

  bool favours_replay() const {
    int64_t bytes = 0;
    for (const SourceInput& input : source.inputs) {
      if (input.role == InputRole::Argument) bytes += element_count(input.tensor.shape) * byte_size(input.tensor.dtype);
    }
    for (const NodeId output : graph.outputs)
      bytes += element_count(graph[output].shape) * byte_size(graph[output].dtype);
    const double copying = 2 * static_cast<double>(bytes) / chip_.memory_bytes_per_s;
    return plan.kernels.size() >= kFewestFavouringReplay &&
           copying < kReplaySecondsPerKernel * static_cast<double>(plan.kernels.size());
  }

  bool may_use_cuda() const {
    return chip_.capability == kHopper && has_fixed_gpu_kernels() &&
           (choices_.target == Target::Cuda || (choices_.target == Target::Fastest && choices_.is_timed));
  }

  std::vector<Way> recurrent_ways(const Kernel& kernel, std::vector<Way> all) const {
    for (const RecurrenceSchedule& schedule : recurrence_schedules(graph, kernel.root, chip_)) {
      all.push_back({to_string(schedule), schedule.estimated_seconds, [=, this, &kernel](bool /*with_fallback*/) {
                       return launches_of(graph, kernel, recurrence_program(graph, kernel.root, schedule, naming.names),
                                          naming.names, chip_);
                     }});
    }
    std::stable_sort(all.begin(), all.end(),
                     [](const Way& a, const Way& b) { return a.estimated_seconds < b.estimated_seconds; });
    return all;
  }

  bool beats_library(NodeId recurrence) const {
    double seconds = recurrence_schedules(graph, recurrence, chip_)[0].estimated_seconds;
    for (const RecurrenceForm& form : recurrence_forms(graph, recurrence, chip_))
      seconds = may_use_cuda() ? std::min(seconds, form.seconds) : seconds;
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
    plain = rewrite(std::move(plain));
    if (pallas || !chip_.is_gpu()) return plain;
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
    const std::optional<HopperChoice> choice = may_use_cuda() ? hopper_choice(graph, id, chip_) : std::nullopt;
    if (!choice) return options;
    if (choices_.target == Target::Cuda) options.clear();
    // Among many launches, which a CUDA graph replays, a template's own launch and its packing cost less.
    const bool splits = graph[graph[id].operands[0]].dtype == DType::Float32 &&
                        graph[id].as<Contract>()->precision == Precision::Float32;
    const bool is_long =
        choice->seconds > kShortestFavouredTemplate || (splits && contractions_ >= kFewestFavouringReplay / 2 &&
                                                        sides_alone(graph, id).products() > kFewestSplitProducts);
    const bool is_favourite =
        options.empty() || (choice->anchor == Anchor::HopperMatmul && is_long && options[0] != "arranged" &&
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

std::vector<Way>::const_iterator find_schedule(const std::vector<Way>& schedules, const std::string& name) {
  return std::find_if(schedules.begin(), schedules.end(), [&](const Way& it) { return it.name == name; });
}

void explain(const Planned& planned, Compilation& result) {
  const SourceGraph& source = planned.source;
  for (const RunTimeSize& size : source.sizes)
    result.explanation.push_back(fmt::format("{}: a run-time size, {}", size.name, size.expression));
  for (const Decision& decision : planned.decisions) {
    if (decision.name == kWholeModule && decision.chosen != kLibrary) continue;
    result.explanation.push_back(
        fmt::format("{}: {} (of {})", decision.name, decision.chosen, join(decision.options, ", ")));
  }
  for (size_t kernel = 0; kernel < planned.plan.kernels.size(); ++kernel) {
    result.explanation.push_back(planned.naming.steps[kernel] + ": " + planned.naming.purposes[kernel]);
    for (const Refused& refused : planned.plan.refused) {
      if (refused.reader != planned.plan.kernels[kernel].root) continue;
      const std::string tensor = planned.naming.names.tensors[tensors_of(planned.graph, refused.node)[0]];
      result.explanation.push_back(fmt::format("  does not fuse {}: {}", tensor, refused.reason));
    }
  }
  for (const Node& node : planned.graph.nodes) {
    const Library* library = node.as<Library>();
    if (library == nullptr) continue;
    ++result.launches;
    result.explanation.push_back(fmt::format("{}: left to {} as {}", operator_name(source, node),
                                             source.jax ? "JAX" : "PyTorch", library->name));
    if (std::count(result.library_calls.begin(), result.library_calls.end(), library->name) == 0) {
      result.library_calls.push_back(library->name);
    }
  }
}

/// Plans the module, with stand-ins from `least` for any run-time sizes, and gives the plan to `use` while they hold.
template <class Use>
auto with_plan(const SourceGraph& captured, const Chip& chip, const Choices& choices, int64_t least, const Use& use) {
  const auto whole = choices.decisions.find(std::string(kWholeModule));
  const bool folds = captured.is_frozen && (whole == choices.decisions.end() || whole->second != kLibrary);
  const auto prepared = [&](const SourceGraph& source) { return folds ? with_folded_norms(source) : source; };
  if (captured.sizes.empty()) return use(Planned(prepared(captured), chip, choices, {}));
  if (choices.target == Target::Cuda || !chip.is_gpu()) throw UserError("run-time sizes need the triton target");
  const std::set<int> kept = size_bound_operators(captured, prepared);
  const SizeScope scope(captured.sizes, captured.fixed_numbers, least);
  return use(Planned(prepared(at_stand_ins(captured)), chip, choices, kept));
}

Compilation written(const Planned& planned, const Chip& chip, const Choices& choices) {
  const SourceGraph& source = planned.source;
  HostProgram host{source, planned.graph, planned.plan, planned.naming.names, {}, planned.is_replayed};
  Compilation result{.decisions = planned.decisions, .launches = static_cast<int>(planned.plan.kernels.size())};
  std::map<std::string, std::string> function_by_key;
  std::vector<std::string> functions;
  std::string code;
  for (size_t kernel = 0; kernel < planned.plan.kernels.size(); ++kernel) {
    const std::vector<Way> schedules = planned.ways(kernel);
    Launches launches = schedules[0].launches(true);
    Step step{planned.naming.steps[kernel], planned.key(kernel, launches)};
    const auto [function, is_new] = function_by_key.try_emplace(step.key, step.name);
    functions.push_back(function->second);
    host.calls.push_back({function->second, sizes_of(launches)});
    if (!is_new) continue;
    const auto given = choices.schedules.find(step.key);
    auto chosen = given == choices.schedules.end() ? schedules.end() : find_schedule(schedules, given->second);
    if (chosen == schedules.end()) chosen = schedules.begin();
    if (chosen != schedules.begin()) launches = chosen->launches(true);
    code += planned.code(kernel, launches);
    for (tile::Buffer input : launches.inputs) {
      std::transform(input.shape.begin(), input.shape.end(), input.shape.begin(), typical);
      step.arguments.push_back({input.name, input.shape, input.dtype});
    }
    step.sizes = example_values(sizes_of(launches));
    if (step.arguments.empty() && !source.jax) step.arguments.push_back({"like", {0}});
    for (const Way& schedule : schedules) step.schedules.push_back(schedule.name);
    step.chosen = chosen->name;
    step.estimated_ms = chosen->estimated_seconds * 1e3;
    result.steps.push_back(std::move(step));
  }
  result.source =
      source.jax ? pallas_module_file(source, planned.graph, planned.plan, planned.naming.names, functions, code, chip)
                 : module_file(host, code, chip);
  for (size_t kernel = functions.size(); kernel-- > 0;) {
    const Space& space = planned.plan.kernels[kernel].space;
    const std::optional<Sides> sides = find_sides(planned.graph, space);
    const std::string next = result.uses.empty() ? "" : result.uses.back().decision;
    result.uses.push_back(
        {functions[kernel], sides ? operator_name(source, planned.graph[space[sides->instance].node]) : next});
  }
  explain(planned, result);
  return result;
}

std::vector<std::string> step_files(const Planned& planned, std::string_view step,
                                    const std::vector<std::string>& schedules) {
  const std::vector<std::string>& steps = planned.naming.steps;
  const auto kernel = static_cast<size_t>(std::find(steps.begin(), steps.end(), step) - steps.begin());
  ensure(kernel < steps.size(), "a step is asked for by a name that compile gave it");
  const std::vector<Way> known = planned.ways(kernel);
  std::vector<std::string> files;
  for (const std::string& name : schedules) {
    const auto schedule = find_schedule(known, name);
    ensure(schedule != known.end(), "a schedule is asked for by a name that compile gave it");
    const std::string code = planned.code(kernel, schedule->launches(false));
    files.push_back(planned.pallas ? pallas_step_file(code, *planned.pallas) : step_file(code));
  }
  return files;
}

}  // namespace

Compilation compile(const SourceGraph& source, const Chip& chip, const Choices& choices) {
  check_framework(source, choices.target, chip);
  if (std::optional<Compilation> whole = compile_without_schedules(source, chip, choices)) return std::move(*whole);
  // A fixed number that the planner comes upon may happen to be a multiple of a stand-in, but hardly of two.
  std::set<std::string> seen;
  for (const int64_t least : kLeastStandIns) {
    Compilation result = with_plan(source, chip, choices, least,
                                   [&](const Planned& planned) { return written(planned, chip, choices); });
    if (source.sizes.empty() || !seen.insert(result.source).second) return result;
  }
  broken("the kernels do not depend on what stands in for the run-time sizes");
}

std::vector<std::string> step_sources(const SourceGraph& source, const Chip& chip, const Choices& choices,
                                      const std::vector<Step>& steps) {
  return with_plan(source, chip, choices, kLeastStandIns[0], [&](const Planned& planned) {
    std::vector<std::string> files;
    for (const Step& step : steps) {
      for (std::string& file : step_files(planned, step.name, step.schedules)) files.push_back(std::move(file));
    }
    return files;
  });
}

}  // namespace kw
