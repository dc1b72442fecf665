#include "compiler/host/forward.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "compiler/host/loops.h"

namespace kw {

namespace {

using host::Operand;
using host::Statement;

constexpr size_t kFewestReplayed = 3;
/// Fewer distinct steps are compiled too soon to be worth the lines that would do it on all cores.
constexpr size_t kFewestBuiltAtOnce = 10;
/// Kernels index with 32 bits wherever sizes are not fixed. This leaves room for a tile that overhangs.
constexpr int64_t kMostElements = 2'000'000'000;

/// Of the extents that kernels count up to, those that no other is a multiple of.
std::vector<Extent> largest_extents(const HostPlan& planned) {
  const Graph& graph = planned.graph;
  std::map<Extent, Extent, ExtentOrder> by_sizes;
  const auto add = [&](Extent count) {
    Extent& largest = by_sizes[count.run_time_part()];
    if (count.factor() > largest.factor()) largest = count;
  };
  std::ranges::for_each(planned.counts, add);
  for (const Kernel& kernel : planned.plan.kernels) {
    for (const Instance& instance : kernel.space.instances) add(kernel.space.points(instance.own_axes));
    for (const auto tensors : {tensors_read, tensors_written}) {
      for (const NodeId tensor : tensors(graph, kernel)) add(element_count(graph[tensor].shape));
    }
  }
  std::vector<Extent> extents;
  for (const auto& entry : by_sizes) {
    const auto outgrows = [&](const auto& other) {
      return other != entry && Index::variable(0, entry.second).stays_below(other.second);
    };
    if (entry.first != 1 && std::ranges::none_of(by_sizes, outgrows)) extents.push_back(entry.second);
  }
  return extents;
}

/// Whether a call that turns out to be refused would have done no harm by running. A failed check of an index would
/// stop the device.
bool is_harmless(const SourceGraph& source, const Graph& graph) {
  return source.updates.empty() && std::ranges::none_of(graph.nodes, [](const Node& node) {
           return checks_index(node) || (node.is<Library>() && node.as<Library>()->is_random);
         });
}

/// Those that launch kernels of the file's own, and are no steps.
int64_t own_calls(const Graph& graph) {
  return std::ranges::count_if(
      graph.nodes, [](const Node& it) { return it.is<Library>() && !it.as<Library>()->definitions.empty(); });
}

bool has_kernels(const HostPlan& planned) { return !planned.plan.kernels.empty() || own_calls(planned.graph) > 0; }

/// Whether it launches kernels and PyTorch computes nothing in it, but for the updates that end it.
bool only_launches(const HostPlan& planned, const std::vector<Statement>& work) {
  const auto calls = std::ranges::count_if(work, [](const Statement& it) {
    return it.as<host::Evaluate>() != nullptr || it.as<host::Clone>() != nullptr || it.as<host::CopyInto>() != nullptr;
  });
  const auto views = std::ranges::count_if(planned.graph.nodes, [](const Node& it) {
    return it.is<Library>() && it.as<Library>()->name == "aten.view.dtype";
  });
  return calls == own_calls(planned.graph) + views && has_kernels(planned);
}

class Forward {
 public:
  Forward(const HostPlan& planned, const TargetTraits& traits)
      : planned_(planned), source_(planned.source), scope_(planned), launches_quickly_(traits.replays_launches) {
    host::Work work(planned, scope_, traits.replays_launches);
    preparation_ = work.preparation();
    work_ = work.launches();
    if (planned.is_replayed) {
      replay_ = host::Replay::CudaGraph;
    } else if (traits.replays_launches && !source_.is_lean && only_launches(planned, work_)) {
      replay_ = host::Replay::LaunchList;
    }
    std::set<std::string_view> steps;
    for (const StepCall& call : planned.calls) steps.insert(call.function);
    builds_first_ = traits.replays_launches && steps.size() >= kFewestBuiltAtOnce;
    const bool is_watched = !source_.built_for.empty() || preparation_;
    watches_meanwhile_ = is_watched && replay_ != host::Replay::None && is_harmless(source_, planned.graph);
    if (is_watched && !watches_meanwhile_) watch_ = scope_.program.add({"watch", host::Holds::Other});
  }

  host::Program write() && {
    add_guards();
    std::vector<host::Function>& functions = scope_.program.functions;
    functions.push_back({.name = "forward",
                         .parameters = {scope_.module},
                         .signature = source_.parameters,
                         .base_class = source_.base_class});
    std::vector<Operand> results = work_.back().operands;
    if ((!has_kernels(planned_) || source_.is_lean) && !planned_.is_replayed) {
      body_.insert(body_.end(), work_.begin(), work_.end() - 1);
    } else {
      results = add_run();
    }
    add_ending(results);
    functions[0].body = std::move(body_);
    if (preparation_) functions.push_back(std::move(*preparation_));
    host::roll_loops(scope_.program);
    return std::move(scope_.program);
  }

 private:
  /// An input that no kernel reads is checked all the same: its shape may be in the graph, or a view of it in the
  /// result. Weights are in the module's table.
  void add_guards() {
    for (const Guard& guard : source_.guards) body_.push_back({host::Expect{guard.expression, guard.literal}});
    if (watch_ >= 0) body_.push_back({host::Watch{}, {{scope_.module}}, {watch_}});
    for (size_t i = 0; i < source_.sizes.size(); ++i)
      body_.push_back({host::Captured{source_.sizes[i].expression}, {}, {scope_.sizes[i]}});
    for (const auto& [condition, origin] : source_.size_conditions) body_.push_back({host::Require{condition, origin}});
    for (const Extent extent : source_.is_lean ? std::vector<Extent>{} : largest_extents(planned_))
      body_.push_back({host::Require{fmt::format("{} <= {}", spelled(extent), kMostElements)}});
    if (source_.inputs.empty()) body_.push_back({host::Captured{"torch.get_default_device()"}, {}, {scope_.device}});
    for (int position = 0; position < std::ssize(source_.inputs); ++position) {
      const bool is_checked = scope_.inputs[position] >= 0 && !(preparation_ && is_only_prepared(position));
      const SourceInput& input = source_.inputs[position];
      if (is_checked && !source_.is_lean) {
        body_.push_back(scope_.check_of(position));
      } else if (is_checked && (is_read(position) || std::ranges::count(source_.updates, position) > 0)) {
        body_.push_back({host::Captured{input.expression}, {}, {scope_.inputs[position]}});
      }
      if (position == 0)
        body_.push_back({host::Captured{source_.inputs[0].expression + ".device"}, {}, {scope_.device}});
    }
    for (const std::string& check : source_.checks) body_.push_back({host::Captured{check}});
    const auto reads_device = [&](const Statement& it) {
      return std::ranges::count(it.operands, scope_.device, &Operand::variable) > 0;
    };
    if (source_.is_lean && std::ranges::none_of(work_, reads_device) &&
        std::ranges::count(source_.names, "device") == 0)
      std::erase_if(body_, [&](const Statement& it) { return it.results == std::vector{scope_.device}; });
  }

  bool is_read(int position) const {
    return std::ranges::any_of(work_, [&](const Statement& it) {
      return std::ranges::count(it.operands, scope_.inputs[position], &Operand::variable) > 0;
    });
  }

  bool is_only_prepared(int position) const { return source_.is_frozen_input(position) && !is_read(position); }

  /// The inputs, other than weights, that `forward` overwrites.
  std::vector<Operand> overwritten() const {
    std::vector<Operand> tensors;
    for (const int position : source_.updates) {
      if (scope_.inputs[position] >= 0) tensors.push_back({scope_.inputs[position]});
    }
    return tensors;
  }

  /// Makes a function of the work, and gives the results of a call of it.
  std::vector<Operand> add_run() {
    std::vector<Operand> operands = overwritten();
    host::Run run{"launch_all",
                  replay_,
                  0,
                  static_cast<int>(operands.size()),
                  watch_ >= 0 && replay_ != host::Replay::None,
                  watches_meanwhile_,
                  builds_first_,
                  launches_quickly_};
    for (int position = 0; position < std::ssize(source_.inputs); ++position) {
      if (scope_.inputs[position] >= 0 && std::ranges::count(source_.updates, position) == 0 && is_read(position))
        operands.push_back({scope_.inputs[position]});
    }
    run.tensors = static_cast<int>(operands.size());
    operands.insert(operands.begin(), {{scope_.module}, {scope_.device}});
    for (const host::Variable size : scope_.sizes) operands.push_back({size});
    host::Function function{run.function};
    if (replay_ != host::Replay::None)
      function.purpose = "All of a call's work. After the first calls, a record of its launches runs in its place.";
    for (const Operand& operand : operands) function.parameters.push_back(operand.variable);
    if (run.has_watch) operands.push_back({watch_});
    Statement call{run, operands};
    std::vector<Operand> results;
    for (const Operand& result : work_.back().operands) {
      const std::string name = scope_.program.variables[result.variable].name;
      results.push_back({call.results.emplace_back(scope_.program.add({name}))});
    }
    body_.push_back(std::move(call));
    function.body = std::move(work_);
    scope_.program.functions.push_back(std::move(function));
    return results;
  }

  /// The result may be an attribute's value from before it is assigned.
  void add_ending(const std::vector<Operand>& results) {
    if (!source_.updates.empty() && !source_.is_lean) {
      body_.push_back({host::MarkChanged{watch_ >= 0}, overwritten()});
      if (watch_ >= 0) body_.back().operands.push_back({watch_});
    }
    if (source_.assignments.empty()) return body_.push_back({host::Return{source_.result}, results});
    const host::Variable result = scope_.program.add({"result", host::Holds::Other});
    body_.push_back({host::Evaluate{source_.result}, results, {result}});
    body_.push_back({host::Assign{join(source_.assignments, ", ", [](const auto& it) { return it.target; }),
                                  join(source_.assignments, ", ", [](const auto& it) { return it.value; })},
                     results});
    body_.push_back({host::Return{}, {{result}}});
  }

  const HostPlan& planned_;
  const SourceGraph& source_;
  host::Scope scope_;
  bool launches_quickly_;
  std::optional<host::Function> preparation_;
  std::vector<Statement> work_;
  host::Replay replay_ = host::Replay::None;
  bool builds_first_ = false;
  bool watches_meanwhile_ = false;
  host::Variable watch_ = -1;
  std::vector<Statement> body_;
};

}  // namespace

bool can_replay(const SourceGraph& source, const Graph& graph, const Plan& plan) {
  const auto is_unknown = [](const SourceOperator& op) {
    // A graph may read a copy of an argument, without the memory around it.
    return op.target == "host.strided_view" || std::ranges::any_of(op.results, &SourceResult::is_unknown);
  };
  const auto is_opaque = [](const Node& it) { return it.is<Library>() && it.as<Library>()->is_opaque; };
  // A graph knows an argument by its address, which a conjugated view shares.
  const auto is_complex = [](const SourceInput& it) { return it.complex && it.role == InputRole::Argument; };
  const auto calls = std::ranges::count_if(graph.nodes, [](const Node& it) { return it.is<Library>(); });
  return plan.kernels.size() + calls >= kFewestReplayed && !source.jax && !source.is_lean && !source.arguments_move &&
         !source.inputs.empty() && std::ranges::none_of(source.operators, is_unknown) &&
         std::ranges::none_of(graph.nodes, is_opaque) && std::ranges::none_of(source.inputs, is_complex);
}

host::Program module_program(const HostPlan& planned, const TargetTraits& traits) {
  return Forward(planned, traits).write();
}

}  // namespace kw
