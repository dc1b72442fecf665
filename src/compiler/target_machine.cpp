#include "compiler/target_machine.h"

#include <algorithm>

#include "compiler/anchors/contraction/strategy.h"
#include "compiler/anchors/kinds.h"
#include "compiler/anchors/recurrence/recurrence.h"
#include "compiler/compiler.h"
#include "compiler/ir/value.h"
#include "compiler/lower/lower.h"
#include "compiler/tiler/launches.h"

namespace kw {

namespace {

constexpr int kFirstWithFp8 = 89;

}  // namespace

std::optional<Compilation> TargetMachine::compile_apart(const SourceGraph& /*source*/,
                                                        const Choices& /*choices*/) const {
  return std::nullopt;
}

/// The operators that touch FP8, which GPUs before Ada, and other chips, have no instructions for.
std::set<int> TargetMachine::declined(const SourceGraph& source) const {
  std::set<int> found;
  if (chip.capability >= kFirstWithFp8) return found;
  const Graph graph = lower(source);
  const auto is_fp8 = [&](NodeId id) { return graph[id].dtype == DType::Float8; };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.source >= 0 && (is_fp8(id) || std::any_of(node.operands.begin(), node.operands.end(), is_fp8)))
      found.insert(node.source);
  }
  return found;
}

std::vector<Value> TargetMachine::lowered(const Call& /*call*/) const { return {}; }

std::optional<std::string> TargetMachine::refusal(const Graph& /*graph*/, const Kernel& /*kernel*/) const {
  return std::nullopt;
}

std::vector<std::string> TargetMachine::strategies(const Graph& graph, NodeId contraction,
                                                   size_t /*contractions*/) const {
  return strategies_for(graph, contraction, *this);
}

std::optional<NodeId> TargetMachine::with_own_strategy(const Graph& /*graph*/, NodeId /*contraction*/,
                                                       const std::string& /*strategy*/, Builder& /*builder*/,
                                                       const Node& /*node*/) const {
  return std::nullopt;
}

double TargetMachine::recurrence_seconds(const Graph& graph, NodeId recurrence) const {
  return recurrence_schedules(graph, recurrence, chip)[0].estimated_seconds;
}

std::vector<Schedule> TargetMachine::schedules(const Graph& graph, const Kernel& kernel, const Space& space) const {
  return schedules_for(graph, kernel, space, chip);
}

std::vector<Implementation> TargetMachine::implementations(const Graph& graph, const Kernel& kernel, const Names& names,
                                                           const std::string& /*step*/) const {
  std::vector<Implementation> all;
  if (const auto whole_programs = kind_of(graph, kernel.space).whole_programs) {
    for (const WholeProgram& program : whole_programs(graph, kernel, chip)) {
      all.push_back({program.name, program.estimated_seconds, [&, write = program.write](bool /*with_fallback*/) {
                       return launches_of(graph, kernel, write(names), names, *this);
                     }});
    }
    return all;
  }
  for (Schedule& schedule : schedules(graph, kernel, kernel.space)) {
    schedule.is_row_major |= traits.has_row_major_tiles;
    all.push_back({to_string(schedule), schedule.estimated_seconds, [&, schedule](bool with_fallback) {
                     return launches_of(graph, kernel, schedule, names, *this, with_fallback);
                   }});
  }
  return all;
}

}  // namespace kw
