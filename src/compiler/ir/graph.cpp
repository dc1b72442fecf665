#include "compiler/ir/graph.h"

#include <fmt/core.h>

#include <algorithm>

#include <array>

#include "base/text.h"

namespace kw {

namespace {

std::string numbers(const Shape& shape) { return "[" + spelled(shape) + "]"; }

std::string references(const std::vector<NodeId>& ids) {
  return join(ids, ", ", [](NodeId id) { return fmt::format("%{}", id); });
}

std::string text_of(const Access& access) {
  std::string text = "[" + join(access.coordinates, ", ", [](const Index& at) { return at.str(); }) + "]";
  for (const Bound& bound : access.bounds)
    text += " if 0 <= " + bound.value.str() + (is_bounded(bound.limit) ? " < " + spelled(bound.limit) : "");
  return text;
}

std::string describe(const Input& input) { return fmt::format("input {}", input.position); }
std::string describe(const Fill& fill) { return "fill " + to_string(fill.value); }
std::string describe(const Iota& iota) { return "iota " + iota.value.str(); }
std::string describe(const Map& map) {
  constexpr std::array<std::string_view, 3> kRoundings{"", "implied ", "skipped "};
  return fmt::format("{}{}", kRoundings.at(static_cast<size_t>(map.rounding)), name_of(map.op));
}
std::string describe(const View& view) {
  return "view " + text_of(view.access) + (view.access.bounds.empty() ? "" : " else " + to_string(view.fill));
}
std::string describe(const Copy& /*copy*/) { return "copy"; }
std::string describe(const Join& joined) { return fmt::format("join {}", joined.axis); }
std::string describe(const Blank& blank) { return fmt::format("blank {}", blank.number); }
std::string describe(const Region& region) {
  return text_of({region.at}) + (region.extents.empty() ? "" : " within " + numbers(region.extents)) +
         (region.reducer ? fmt::format(" by {}", name_of(*region.reducer)) : "");
}
std::string describe(const Update& update) { return "update " + describe(update.region); }
std::string describe(const Slot& slot) { return "slot " + describe(slot.region); }
std::string describe(const Filled& /*filled*/) { return "filled"; }
std::string describe(const Reduce& reduce) {
  constexpr std::array<std::string_view, 3> kThinParts{"", " of products", " of slices"};
  return fmt::format("reduce {} [{}]{}", name_of(reduce.reducer), join_numbers(reduce.axes),
                     kThinParts.at(static_cast<size_t>(reduce.thin)));
}
std::string describe(const Scan& scan) { return fmt::format("scan {} {}", name_of(scan.reducer), scan.axis); }
std::string describe(const Recur& recur) {
  constexpr std::array<std::string_view, 4> kCells{"tanh", "relu", "gru", "lstm"};
  return fmt::format("recur {}", kCells.at(static_cast<size_t>(recur.cell)));
}
std::string describe(const Sort& sort) { return fmt::format("sort from runs of {}", sort.run); }
std::string describe(const Iterate& loop) {
  return fmt::format("iterate {} times over {} states and {} sequences {{\n{}}}", loop.steps, loop.states,
                     loop.sequences, to_string(*loop.body));
}
std::string describe(const Contract& contract) {
  constexpr std::array<std::string_view, 5> kAnchors{"contract", "matmul template", "convolution template", "scores",
                                                     "attention"};
  const auto rounded = [&](size_t operand) { return contract.is_rounded.at(operand) ? "rounded " : ""; };
  return fmt::format("{} {}{}{} over {} of {}{} times {}{}", kAnchors.at(static_cast<size_t>(contract.anchor)),
                     contract.is_packed ? "packed " : "", contract.zeroes_masked_rows ? "or zero " : "",
                     name_of(contract.precision), numbers(contract.summed), rounded(0), text_of(contract.lhs),
                     rounded(1), text_of(contract.rhs));
}
std::string describe(const Guarded& /*guarded*/) { return "guarded"; }
std::string describe(const Gather& gather) { return fmt::format("gather {}", gather.axis); }
std::string describe(const Library& library) { return "library " + library.call; }
std::string describe(const Part& part) { return fmt::format("part {}", part.position); }

}  // namespace

std::string_view name_of(Reducer reducer) {
  constexpr std::array<std::string_view, 8> kNames{"sum",    "product", "max",     "min",
                                                   "argmax", "argmin",  "moments", "softmax"};
  return kNames.at(static_cast<size_t>(reducer));
}

std::string_view name_of(Precision precision) {
  constexpr std::array<std::string_view, 4> kNames{"float32", "tf32", "float16", "bfloat16"};
  return kNames.at(static_cast<size_t>(precision));
}

bool gives_pair(Reducer reducer) { return reducer >= Reducer::ArgMax; }

bool gives_tuple(const Node& node) {
  if (const auto* reduce = node.as<Reduce>()) return gives_pair(reduce->reducer) || node.operands.size() > 1;
  return node.is<Iterate>() || (node.is<Library>() && node.as<Library>()->returns_tuple);
}

bool runs_alone(const Node& node) { return node.is<Recur>() || node.is<Iterate>(); }

bool is_full_float32(const Graph& graph, const Node& contraction) {
  return graph[contraction.operands[0]].dtype == DType::Float32 &&
         contraction.as<Contract>()->precision == Precision::Float32;
}

bool has_absent_taps(const Node& contraction) {
  const Contract& how = *contraction.as<Contract>();
  const auto rank = static_cast<int>(contraction.shape.size());
  return std::any_of(how.rhs.bounds.begin(), how.rhs.bounds.end(), [&](const Bound& bound) {
    const auto divides = [](const Index::Term& term) { return term.dividend != nullptr; };
    const std::vector<int> variables = bound.value.variables();
    const bool follows_phase = !variables.empty() && variables.front() < rank &&
                               std::any_of(bound.value.terms().begin(), bound.value.terms().end(), divides);
    return follows_phase && std::find(how.lhs.bounds.begin(), how.lhs.bounds.end(), bound) == how.lhs.bounds.end();
  });
}

bool checks_index(const Node& node) { return node.is<Map>() && node.as<Map>()->op == Op::Within; }

bool depends_on_sizes(const Node& node) {
  const auto varies = [](const Access& access) {
    return std::any_of(access.coordinates.begin(), access.coordinates.end(),
                       [](const Index& at) { return !at.is_fixed(); }) ||
           std::any_of(access.bounds.begin(), access.bounds.end(),
                       [](const Bound& bound) { return !bound.value.is_fixed() || is_run_time(bound.limit); });
  };
  if (std::any_of(node.shape.begin(), node.shape.end(), [](Extent extent) { return is_run_time(extent); })) return true;
  if (const auto* iota = node.as<Iota>()) return !iota->value.is_fixed();
  if (const auto* view = node.as<View>()) return varies(view->access);
  if (const auto* update = node.as<Update>()) return varies({update->region.at});
  if (const auto* how = node.as<Contract>())
    return is_run_time(element_count(how->summed)) || varies(how->lhs) || varies(how->rhs);
  return node.is<Library>() && node.as<Library>()->reads_sizes;
}

std::vector<std::vector<NodeId>> users_of(const Graph& graph) {
  std::vector<std::vector<NodeId>> users(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) users[operand].push_back(id);
  }
  for (const NodeId output : graph.outputs) users[output].push_back(-1);
  return users;
}

std::string to_string(const Node& node) {
  const std::string operation = std::visit([](const auto& kind) { return describe(kind); }, node.operation);
  return fmt::format("{}{} = {}{}", name_of(node.dtype), numbers(node.shape), operation,
                     node.operands.empty() ? "" : " (" + references(node.operands) + ")");
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (NodeId id = 0; id < graph.size(); ++id) text += fmt::format("%{}: {}\n", id, to_string(graph[id]));
  return text + "return " + references(graph.outputs) + "\n";
}

}  // namespace kw
