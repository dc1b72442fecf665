#include "compiler/host/naming.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/text.h"
#include "compiler/ir/free_nodes.h"

namespace kw {

namespace {

/// With the number of a repeat and the role of a launch, as in "_12_kernel", a name stays within 40 characters.
constexpr size_t kLongestStepName = 26;

std::string kind_of(const SourceOperator& op) {
  const size_t start = op.target.find_first_not_of('_', op.target.find('.') + 1);
  std::string kind = op.target.substr(start, op.target.find('.', start) - start);
  std::replace(kind.begin(), kind.end(), '-', '_');
  if (kind.starts_with("native_batch_norm")) return "batch_norm";
  return kind == "scaled_dot_product_attention" ? "attention" : (kind == "to_copy" ? "cast" : kind);
}

/// What stays true of an operator wherever its layer repeats.
std::string short_name(const SourceGraph& source, int position) {
  if (position < 0) return "value";
  const SourceOperator& op = source.operators[position];
  return op.short_name.empty() ? kind_of(op) : op.short_name;
}

/// What to call a result whose operator has the name of one of Python's builtins.
std::string unshadowed(const std::string& name) {
  static const std::map<std::string, std::string> kResults{
      {"abs", "magnitude"}, {"all", "all_true"},  {"any", "any_true"}, {"max", "maximum"}, {"min", "minimum"},
      {"pow", "power"},     {"round", "rounded"}, {"slice", "sliced"}, {"sum", "summed"}};
  const auto found = kResults.find(name);
  return found != kResults.end() ? found->second : name;
}

/// The operand of a packed contraction that each tensor of its packing stands for, and as what.
struct Role {
  std::string operand;
  std::string suffix;
};

std::map<NodeId, Role> packing_roles(const SourceGraph& source, const Graph& graph) {
  std::map<NodeId, Role> roles;
  const auto origin = [&](NodeId id) {
    while (!graph[id].operands.empty() &&
           (graph[id].is<View>() || (graph[id].is<Map>() && graph[id].as<Map>()->op == Op::Cast))) {
      id = graph[id].operands[0];
    }
    const Input* input = graph[id].as<Input>();
    return input != nullptr ? source.inputs[input->position].short_name : short_name(source, graph[id].source);
  };
  for (const Node& node : graph.nodes) {
    if (const Contract* contract = node.as<Contract>(); contract != nullptr && contract->is_packed) {
      for (const NodeId operand : node.operands) {
        const Node& given = graph[operand];
        const bool is_copy = given.is<View>() || (given.is<Map>() && given.source == node.source);
        const bool is_rounded = contract->is_rounded.at(operand == node.operands[0] ? 0 : 1);
        if (is_copy)
          roles[operand] = {origin(is_rounded && given.is<Map>() ? given.operands.back() : operand), "packed"};
      }
    }
    if (!node.is<Guarded>() || graph[node.operands[0]].is<Contract>()) continue;
    const Node& scaled = graph[node.operands[0]];
    const Node& inner = graph[scaled.operands[0]];
    const bool packs_both = !inner.is<Contract>();
    const std::vector<NodeId> scales{inner.operands[1], scaled.operands[1]};
    const std::vector<NodeId>& halves = (packs_both ? graph[inner.operands[0]] : inner).operands;
    const std::vector<NodeId>& originals = graph[node.operands[1]].operands;
    for (size_t side = packs_both ? 0 : 1; side < 2; ++side) {
      const bool is_swapped = !packs_both && origin(halves[0]) == origin(originals[1]);
      const std::string operand = origin(originals[is_swapped ? 0 : side]);
      roles[halves[side]] = {operand, halves.size() > 2 ? "high" : "half"};
      if (halves.size() > 2) roles[halves[halves.size() - 2 + side]] = {operand, "low"};
      for (NodeId tally = node.operands[node.operands.size() - 2 + side];
           graph[tally].is<Reduce>() || graph[tally].is<Copy>(); tally = graph[tally].operands[0]) {
        roles[tally] = {operand, "misfit"};
      }
      NodeId scale = scales[side];
      while (graph[scale].is<View>()) scale = graph[scale].operands[0];
      roles[scale] = {operand, "scale"};
      while (!graph[scale].is<Reduce>() && !graph[scale].operands.empty()) {
        scale = graph[scale].operands[graph[scale].operands.size() == 3 ? 2 : 0];
      }
      roles[scale] = {operand, "peak"};
    }
  }
  return roles;
}

/// What each tensor of a recurrent layer is to it.
std::map<NodeId, std::string> recurrence_suffixes(const Graph& graph) {
  std::map<NodeId, std::string> suffixes;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Recur* recur = graph[id].as<Recur>();
    if (recur == nullptr) continue;
    const std::array names{"_gates", "_weight", "_first", recur->cell == Cell::Gru ? "_bias" : "_first_cell"};
    for (size_t i = 0; i < graph[id].operands.size(); ++i) {
      const NodeId operand = graph[id].operands[i];
      if (graph[operand].source == graph[id].source) suffixes.emplace(operand, names.at(i));
    }
    suffixes[id] = "_states";
  }
  return suffixes;
}

std::map<NodeId, std::string> joining_suffixes(const Graph& graph) {
  std::map<NodeId, std::string> suffixes;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!graph[id].is<Slot>()) continue;
    suffixes[id] = "_piece";
    if (graph[graph[id].operands[1]].is<View>()) suffixes.emplace(graph[id].operands[1], "_place");
  }
  return suffixes;
}

std::string statistic_name(const Graph& graph, const Node& node) {
  const Part* part = node.as<Part>();
  const Reduce* reduce = part != nullptr ? graph[node.operands[0]].as<Reduce>() : nullptr;
  if (reduce == nullptr || reduce->reducer == Reducer::Sum) return "";
  if (reduce->reducer == Reducer::Moments) return part->position == 0 ? "_mean" : "_squares";
  if (reduce->reducer == Reducer::Softmax) return part->position == 0 ? "_peak" : "_sum";
  return part->position == 0 ? "_values" : "_indices";
}

/// The positions of the operators that a kernel computes.
std::set<int> operators_of(const Graph& graph, const std::vector<std::vector<NodeId>>& users, const Kernel& kernel) {
  std::set<int> found;
  for (const Instance& instance : kernel.space.instances) {
    const Node& node = graph[instance.node];
    // All readers of a value share one widening cast, which is of the first one's operator.
    const bool is_shared = is_widening(graph, node) && users[instance.node].size() > 1;
    if (!instance.is_load && node.source >= 0 && !node.operands.empty() && !is_shared) found.insert(node.source);
  }
  if (found.empty()) found.insert(graph[kernel.root].source);
  if (kernel.sequel) found.merge(operators_of(graph, users, *kernel.sequel));
  return found;
}

bool is_numbered(const std::string& name) {
  const auto starts_number = [](char a, char b) { return a == '_' && b >= '0' && b <= '9'; };
  return std::adjacent_find(name.begin(), name.end(), starts_number) != name.end();
}

/// What an operator does, in a word: the user's name for its layer if that is short and unnumbered, else its kind.
std::string word_for(const SourceOperator& computed) {
  const bool is_own = !computed.short_name.empty() && !is_numbered(computed.name);
  return is_own && computed.short_name.size() <= kLongestStepName / 2 ? computed.short_name : kind_of(computed);
}

/// As many of its words as fit, each once; arithmetic goes first. Casts are named only where nothing else is done.
std::string step_name(std::vector<std::string> words) {
  std::set<std::string> seen{"cast"};
  std::erase_if(words, [&](const std::string& word) { return !seen.insert(word).second; });
  if (words.empty()) return "run_cast";
  const std::string prefix = words.size() > 1 ? "fused_" : "run_";
  static const std::set<std::string> kArithmetic{"add", "sub", "mul", "div", "neg", "lt", "le", "gt", "ge", "iota"};
  for (size_t i = words.size(); i-- > 0 && prefix.size() + join(words, "_").size() > kLongestStepName;) {
    if (kArithmetic.contains(words[i])) words.erase(words.begin() + static_cast<std::ptrdiff_t>(i));
  }
  std::string name = prefix + words[0];
  for (size_t i = 1; i < words.size() && name.size() + 1 + words[i].size() <= kLongestStepName; ++i) {
    name += "_" + words[i];
  }
  return name.size() <= kLongestStepName ? name : name.substr(0, name.rfind('_', kLongestStepName));
}

/// Numbers the hints until the tensors of each kernel differ.
std::vector<std::string> tensor_names(const Graph& graph, const Plan& plan, const std::vector<std::string>& hints,
                                      const Identifiers& reserved) {
  std::map<NodeId, std::vector<size_t>> kernels_of;
  for (size_t kernel = 0; kernel < plan.kernels.size(); ++kernel) {
    for (const auto tensors : {tensors_read, tensors_written, tensors_passed}) {
      for (const NodeId tensor : tensors(graph, plan.kernels[kernel])) kernels_of[tensor].push_back(kernel);
    }
  }
  std::vector<std::string> names = hints;
  std::vector<std::set<std::string>> taken(plan.kernels.size());
  for (const auto& entry : kernels_of) {
    std::string& name = names[entry.first];
    const auto has_it = [&](size_t kernel) { return taken[kernel].contains(name); };
    for (int number = 2; reserved.is_taken(name) || std::ranges::any_of(entry.second, has_it); ++number)
      name = hints[entry.first] + "_" + std::to_string(number);
    for (const size_t kernel : entry.second) taken[kernel].insert(name);
  }
  return names;
}

}  // namespace

std::string operator_name(const SourceGraph& source, const Node& node) {
  return node.source >= 0 ? source.operators[node.source].name : "value";
}

Naming name_plan(const SourceGraph& source, const Graph& graph, const Plan& plan) {
  const std::map<NodeId, Role> roles = packing_roles(source, graph);
  std::map<NodeId, std::string> suffixes = recurrence_suffixes(graph);
  suffixes.merge(joining_suffixes(graph));
  Naming naming;
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto role = roles.find(id);
    std::string name = unshadowed(short_name(source, node.source) + statistic_name(graph, node) + suffixes[id]);
    if (role != roles.end()) {
      name = role->second.operand + "_" + role->second.suffix;
    } else if (is_widening(graph, node) && suffixes[id].empty()) {
      name = naming.hints[behind_views(graph, node.operands[0])] + "_wide";  // not after the first to read it
    }
    const bool ends_operator = std::any_of(users[id].begin(), users[id].end(),
                                           [&](NodeId user) { return user < 0 || graph[user].source != node.source; });
    const bool is_worth_a_line = !node.operands.empty() && (ends_operator || role != roles.end());
    naming.names.values.push_back(is_worth_a_line ? name : "");
    const Input* input = node.as<Input>();
    naming.hints.push_back(input != nullptr ? source.inputs[input->position].short_name : name);
  }
  for (const Kernel& kernel : plan.kernels) {
    for (const NodeId tensor : tensors_passed(graph, kernel)) naming.hints[tensor] += "_reduced";
  }
  for (const RunTimeSize& size : source.sizes) naming.step_names.reserve(size.name);
  naming.names.tensors = tensor_names(graph, plan, naming.hints, naming.step_names);

  naming.step_names.reserve_words(source.preamble);
  for (const std::string& name : source.names) naming.step_names.reserve(name);
  for (const std::string& name : naming.names.tensors) naming.step_names.reserve(name);
  for (const Kernel& kernel : plan.kernels) {
    std::vector<std::string> operators;
    std::vector<std::string> words;
    for (const int position : operators_of(graph, users, kernel)) {
      if (const std::string name = short_name(source, position); std::ranges::count(operators, name) == 0)
        operators.push_back(name);
      words.push_back(position < 0 ? "value" : word_for(source.operators[position]));
    }
    if (graph[kernel.root].is<Recur>()) {
      naming.purposes.push_back("Takes one layer of " + operators.back() + " through all its time steps.");
      naming.steps.push_back("loop_" + words.back());
      continue;
    }
    const auto tensor = [&](const Kernel& rider) { return naming.names.tensors[rider.root]; };
    const std::string besides = kernel.riders.empty() ? "" : " Also writes " + join(kernel.riders, ", ", tensor) + ".";
    const auto role = roles.find(kernel.root);
    if (role == roles.end() || !computed<Contract>(graph, kernel.space).empty()) {
      naming.purposes.push_back((operators.size() > 1 ? "Fuses " : "Computes ") + join(operators, ", ") + "." +
                                besides);
      naming.steps.push_back(step_name(words));
      continue;
    }
    const auto& [operand, suffix] = role->second;
    const bool packs = suffix != "peak" && (suffix != "misfit" || !kernel.side_outputs.empty());
    const std::string verb = packs ? "pack_" : "measure_";
    const bool is_plain = !is_numbered(operand) && verb.size() + operand.size() <= kLongestStepName;
    naming.steps.push_back(verb + (is_plain ? operand : "operand"));
    naming.purposes.push_back((packs ? "Lays out " + operand + " for " : "Measures " + operand + "'s range for ") +
                              operators.back() + "." + besides);
  }
  return naming;
}

}  // namespace kw
