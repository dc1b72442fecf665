#include "compiler/host/work.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "compiler/ir/free_nodes.h"

namespace kw::host {

namespace {

/// Memory is given back early only where there is enough of it to matter.
constexpr int64_t kSmallestFreed = int64_t{1} << 20;
constexpr int kFewestCopiedTogether = 3;

bool is_unknown(const SourceGraph& source, TensorId id) {
  auto number = id.number - std::ssize(source.inputs);
  for (const SourceOperator& op : source.operators) {
    if (number >= 0 && number < std::ssize(op.results)) return op.results[number].is_unknown();
    number -= std::ssize(op.results);
  }
  return false;
}

/// The shelves follow the containers that a weight is in: `self.net.layers[3].mlp.weight` has `["net.layers"][3]`.
std::vector<PathStep> shelf_of(const SourceInput& weight) {
  std::vector<PathStep> shelf;
  std::string names;
  for (const PathStep& step : weight.path) {
    names += step.text;
    if (!step.is_index()) continue;
    if (!names.empty()) shelf.push_back({"[" + python_string(std::exchange(names, {}).substr(1)) + "]"});
    shelf.push_back({"", step.index});
  }
  return shelf;
}

std::string spelled(const std::vector<PathStep>& path) {
  return join(path, "",
              [](const PathStep& it) { return it.is_index() ? "[" + std::to_string(it.index) + "]" : it.text; });
}

Index offset_of(const Graph& graph, const Node& view) {
  return flatten(view.as<View>()->access.coordinates, graph[view.operands[0]].shape);
}

}  // namespace

Scope::Scope(const HostPlan& planned)
    : source(planned.source),
      program{.taken_names = source.names, .is_jax = source.jax.has_value()},
      module(program.add({"self", Holds::Module, true})),
      device(program.add({"device", Holds::Other, true})) {
  for (const StepCall& call : planned.calls) program.taken_names.push_back(call.function);
  for (const RunTimeSize& size : source.sizes) sizes.push_back(program.add({size.name, Holds::Other, true}));
  for (const SourceInput& input : source.inputs)
    inputs.push_back(
        input.role == InputRole::Weight && !source.jax ? -1 : program.add({input.tensor.name, Holds::Tensor, true}));
}

Statement Scope::check_of(int position) const {
  const SourceInput& input = source.inputs[position];
  const std::string dtype = input.opaque_dtype.empty() ? torch_type(input.tensor.dtype) : "torch." + input.opaque_dtype;
  const std::string& label = input.role == InputRole::Argument ? input.expression : input.tensor.name;
  return {CheckInput{label, input.expression, input.tensor.shape, dtype}, {}, {inputs[position]}};
}

Work::Work(const HostPlan& planned, Scope& scope, bool gathers_updates, ViewWriter write_view)
    : planned_(planned),
      source_(planned.source),
      graph_(planned.graph),
      plan_(planned.plan),
      scope_(scope),
      write_view_(std::move(write_view)),
      frozen_(plan_.frozen) {
  for (size_t i = 0; i < plan_.kernels.size(); ++i) kernel_at_[plan_.kernels[i].root] = i;
  for (const Node& node : graph_.nodes) {
    if (node.is<Slot>()) destinations_.insert(node.operands[1]);
  }
  const size_t results = graph_.outputs.size() - source_.updates.size();
  for (size_t i = 0; i < source_.updates.size(); ++i) {
    const int position = source_.updates[i];
    NodeId value = graph_.outputs[results + i];
    while (graph_[value].is<Filled>()) value = graph_[value].operands[0];
    if (graph_[value].is<Input>() && graph_[value].as<Input>()->position == position) continue;
    copied_.emplace(graph_.outputs[results + i], position);
    const SourceInput& input = source_.inputs[position];
    const bool is_small = typical(element_count(input.tensor.shape)) < kSmallestFreed;
    if (gathers_updates && (input.role == InputRole::Weight || is_small)) gathered_.insert(position);
  }
  // A segment's copies would be nodes of another kind in its graph's recording, which slow its launch.
  if (gathered_.size() < kFewestCopiedTogether && !source_.arguments_move) gathered_.clear();
  plan_shelves();
}

/// The tensors that the statement for a node reads.
std::vector<NodeId> Work::reads(NodeId id) const {
  if (const auto kernel = kernel_at_.find(id); kernel != kernel_at_.end())
    return tensors_read(graph_, plan_.kernels[kernel->second]);
  if (graph_[id].is<Filled>()) return {graph_[id].operands[0]};
  const bool is_alias = plan_.aliases.contains(id) && element_count(graph_[id].shape) != 0;
  return is_alias || graph_[owner_of(graph_, id)].is<Library>() ? graph_[id].operands : std::vector<NodeId>{};
}

/// A tensor goes on the shelf of the innermost layer that it follows from.
void Work::plan_shelves() {
  std::set<NodeId> read(graph_.outputs.begin(), graph_.outputs.end());
  std::vector<std::vector<PathStep>> shelves(graph_.size());
  for (NodeId id = 0; id < graph_.size() && source_.is_frozen; ++id) {
    if (!frozen_[id]) {
      for (const NodeId tensor : reads(id)) read.insert(tensor);
      continue;
    }
    if (const Input* input = graph_[id].as<Input>()) shelves[id] = shelf_of(source_.inputs[input->position]);
    for (const NodeId operand : graph_[id].operands) {
      if (shelves[operand].size() > shelves[id].size()) shelves[id] = shelves[operand];
    }
  }
  std::map<std::string, Identifiers> names;
  for (const NodeId tensor : read) {
    if (!frozen_[tensor] || graph_[tensor].is<Input>()) continue;
    std::vector<PathStep>& path = kept_[tensor].path = shelves[tensor];
    path.push_back({"." + names[spelled(path)].fresh(planned_.naming.hints[tensor])});
  }
}

/// The tensor whose memory it may be a view of.
NodeId Work::memory_of(NodeId tensor) const {
  const Node& node = graph_[owner_of(graph_, tensor)];
  const bool is_view = plan_.aliases.contains(tensor) || (node.is<Library>() && node.as<Library>()->is_view);
  return is_view && !node.operands.empty() ? memory_of(node.operands[0]) : tensor;
}

bool Work::may_have_strides(NodeId tensor) const {
  if (write_view_) return false;
  const Node& node = graph_[owner_of(graph_, tensor)];
  if (node.is<Input>() || node.is<Library>()) return true;
  if (!plan_.aliases.contains(tensor) || !node.is<View>() || element_count(node.shape) == 0) return false;
  if (is_reshape(graph_, node)) return may_have_strides(node.operands[0]);
  const Index offset = offset_of(graph_, node);
  return offset - offset.constant() != flatten(axes_of(node.shape), node.shape);
}

void Work::begin() {
  opening_.clear();
  body_.clear();
  values_.clear();
  contiguous_.clear();
  shelf_ = kept_.empty() ? -1 : scope_.program.add({"frozen", Holds::Shelf});
}

Variable Work::variable_for(NodeId tensor) {
  const Library* library = graph_[tensor].as<Library>();
  const bool is_large =
      typical(element_count(graph_[tensor].shape)) >= kSmallestFreed || (library != nullptr && library->returns_tuple);
  const bool is_freed = is_large && !write_view_ && !graph_[memory_of(tensor)].is<Input>();
  return scope_.program.add({planned_.naming.hints[tensor], is_freed ? Holds::LargeTensor : Holds::Tensor});
}

Operand Work::add(Operation operation, std::vector<Operand> operands, NodeId like) {
  body_.push_back({std::move(operation), std::move(operands), {variable_for(like)}});
  return {body_.back().results[0]};
}

/// With the sizes that the statement may read by name.
std::vector<Operand> Work::with_context(std::vector<Operand> operands) const {
  for (size_t i = 0; i < scope_.sizes.size() && !is_preparing_; ++i) operands.push_back({scope_.sizes[i]});
  return operands;
}

Operand Work::input(int position) {
  const SourceInput& input = source_.inputs[position];
  if (scope_.inputs[position] >= 0) {
    if (is_preparing_) opening_.push_back(scope_.check_of(position));
    return {scope_.inputs[position]};
  }
  if (input.path.empty()) {
    opening_.push_back({Captured{input.expression}, {{scope_.module}}, {scope_.program.add({input.short_name})}});
    return {opening_.back().results[0]};
  }
  Operand weight{scope_.module, input.path};
  const size_t reached = scope_.program.variables[scope_.module].name.size() + spelled(input.path).size();
  if (reached < input.expression.size()) weight.path.push_back({input.expression.substr(reached)});
  return weight;
}

Operand Work::value_of(NodeId tensor) {
  if (const auto known = values_.find(tensor); known != values_.end()) return known->second;
  if (const Input* given = graph_[tensor].as<Input>()) return values_[tensor] = input(given->position);
  return {shelf_, kept_.at(tensor).path};
}

Operand Work::updates() {
  if (updates_ < 0) {
    updates_ = scope_.program.add({"updates", Holds::Other});
    opening_.push_back({NewUpdates{}, {}, {updates_}});
  }
  return {updates_};
}

/// What is copied for it is copied once, but for a weight, whose path must stay visible to loops.
Operand Work::contiguous(NodeId tensor) {
  if (const auto known = contiguous_.find(tensor); known != contiguous_.end()) return known->second;
  Operand value = value_of(tensor);
  if (!may_have_strides(tensor)) return value;
  const bool is_input = graph_[tensor].is<Input>();
  const bool is_written = destinations_.contains(tensor);
  if (is_input && graph_[tensor].dtype != source_.inputs[graph_[tensor].as<Input>()->position].tensor.dtype) {
    value.path.push_back({".contiguous().view(" + torch_type(graph_[tensor].dtype) + ")"});
    return value;
  }
  if (!value.path.empty() && !is_written) {
    value.path.push_back({".contiguous()"});
    return value;
  }
  Statement made{Contiguous{}, {value}, {variable_for(tensor)}};
  if (is_input && is_written) made = {Writable{}, {value, updates()}, made.results};
  (is_input && value.path.empty() ? opening_ : body_).push_back(made);
  return contiguous_[tensor] = {made.results[0]};
}

void Work::add_step(size_t kernel) {
  const StepCall& call = planned_.calls[kernel];
  Statement step{CallStep{call.function}};
  for (const NodeId tensor : tensors_read(graph_, plan_.kernels[kernel])) {
    const auto skipped = call.starts.find(step.operands.size());
    Operand operand = contiguous(tensor);
    if (skipped != call.starts.end()) {
      const Extent start = skipped->second;
      Extent unit = 1;  // so that a loop's first turn is like the others
      for (size_t other = 0; other < planned_.calls.size() && start == 0; ++other) {
        const StepCall& it = planned_.calls[other];
        if (it.function == call.function && it.starts.at(skipped->first) != 0)
          unit = it.starts.at(skipped->first).run_time_part();
      }
      operand = add(Skip{start == 0 ? unit : start.run_time_part()},
                    with_context({operand, {.number = start.factor()}}), tensor);
      scope_.program.variables[operand.variable] = {planned_.naming.hints[tensor] + "_part"};
    }
    step.operands.push_back(operand);
  }
  if (step.operands.empty() && !write_view_) {
    body_.push_back({Allocate{{0}}, {{scope_.device}}, {scope_.program.add({"like"})}});
    step.operands.push_back({body_.back().results[0]});
  }
  for (const Extent size : call.sizes) {
    const auto named = std::ranges::find(source_.sizes, kw::spelled(size), &RunTimeSize::name);
    step.operands.push_back({scope_.sizes.at(named - source_.sizes.begin())});
  }
  for (const NodeId tensor : tensors_written(graph_, plan_.kernels[kernel]))
    values_[tensor] = {step.results.emplace_back(variable_for(tensor))};
  body_.push_back(std::move(step));
}

Operand Work::add_alias(NodeId id) {
  const Node& node = graph_[id];
  const bool is_empty = element_count(node.shape) == 0;
  if (write_view_)
    return add(Evaluate{write_view_(node)}, is_empty ? std::vector<Operand>{} : std::vector{value_of(node.operands[0])},
               id);
  if (is_empty || node.is<Blank>()) return add(Allocate{node.shape, node.dtype}, with_context({{scope_.device}}), id);
  const NodeId operand = node.operands[0];
  if (node.is<Filled>()) return contiguous(operand);
  if (is_reshape(graph_, node)) return add(Reshape{node.shape}, with_context({value_of(operand)}), id);
  const Index offset = offset_of(graph_, node);
  Window window{node.shape, {}, offset.substitute([](int, Extent) { return Index(0); }) - offset.constant()};
  for (size_t axis = 0; axis < node.shape.size(); ++axis)
    window.strides.push_back(offset.factor_of(static_cast<int>(axis)));
  return add(window, with_context({contiguous(operand), {.number = offset.constant()}}), id);
}

/// Gives the tensors that it has made.
std::vector<NodeId> Work::add_node(NodeId id) {
  const Node& node = graph_[id];
  if (const auto kernel = kernel_at_.find(id); kernel != kernel_at_.end()) {
    add_step(kernel->second);
    return tensors_written(graph_, plan_.kernels[kernel->second]);
  }
  if (plan_.aliases.contains(id)) {
    values_[id] = add_alias(id);
  } else if (const Library* library = node.as<Library>()) {
    std::vector<Operand> operands;
    for (const NodeId operand : node.operands) operands.push_back(value_of(operand));
    if (library->call.find("{device}") != std::string::npos) operands.push_back({scope_.device});
    if (library->name.starts_with("host.")) scope_.program.taken_names.push_back(library->name.substr(5));
    values_[id] = add(Evaluate{library->call}, with_context(operands), id);
  } else if (graph_[owner_of(graph_, id)].is<Library>()) {
    values_[id] = add(Pick{node.as<Part>()->position}, {value_of(node.operands[0])}, id);
  } else {
    return {};
  }
  return {id};
}

std::optional<Function> Work::preparation() {
  if (kept_.empty()) return std::nullopt;
  begin();
  is_preparing_ = true;
  for (NodeId id = 0; id < graph_.size(); ++id) {
    if (!frozen_[id]) continue;
    for (const NodeId tensor : add_node(id)) {
      if (!kept_.contains(tensor)) continue;
      Operand shelf{shelf_, kept_.at(tensor).path};
      const std::string name = shelf.path.back().text.substr(1);
      shelf.path.pop_back();
      if (body_.back().as<Keep>() == nullptr || body_.back().operands[0] != shelf) body_.push_back({Keep{}, {shelf}});
      std::get<Keep>(body_.back().operation).names.push_back(name);
      body_.back().operands.push_back(values_.at(tensor));
    }
  }
  is_preparing_ = false;
  body_.insert(body_.begin(), opening_.begin(), opening_.end());
  body_.push_back({Return{}});
  return Function{std::string(kPreparation),
                  "Keeps all that a call needs of what follows from the frozen weights alone.",
                  {scope_.module, scope_.device, shelf_},
                  std::move(body_)};
}

/// Those that must be copied are, before any input changes.
std::vector<Operand> Work::own_results() {
  std::vector<Operand> values;
  std::set<NodeId> returned;
  for (size_t i = 0; i + source_.updates.size() < graph_.outputs.size(); ++i) {
    const NodeId output = graph_.outputs[i];
    const NodeId memory = memory_of(output);
    if (!write_view_ && (graph_[memory].is<Input>() || frozen_[memory] || !returned.insert(memory).second)) {
      values.push_back(add(Clone{}, {value_of(output)}, output));
    } else {
      values.push_back(is_unknown(source_, source_.outputs[i]) ? value_of(output) : contiguous(output));
    }
  }
  return values;
}

/// Notes new values where they are made, so that this repeats with the layers.
void Work::add_updates(const std::vector<NodeId>& made) {
  std::vector<Operand> pairs;
  for (const NodeId tensor : made) {
    if (graph_[memory_of(tensor)].is<Input>()) continue;
    for (auto [at, end] = copied_.equal_range(tensor); at != end;) {
      if (gathered_.contains(at->second)) pairs.insert(pairs.end(), {input(at->second), value_of(tensor)});
      at = gathered_.contains(at->second) ? copied_.erase(at) : std::next(at);
    }
  }
  if (pairs.empty()) return;
  pairs.insert(pairs.begin(), updates());
  body_.push_back({AddUpdates{}, pairs});
}

std::vector<Statement> Work::launches() {
  begin();
  if (!kept_.empty())
    opening_.push_back({Prepare{std::string(kPreparation)}, {{scope_.module}, {scope_.device}}, {shelf_}});
  for (NodeId id = 0; id < graph_.size(); ++id) {
    if (!frozen_[id] && !plan_.returned_views.contains(id)) add_updates(add_node(id));
  }
  for (const NodeId view : plan_.returned_views) {
    if (!frozen_[view]) add_node(view);
  }
  const std::vector<Operand> results = own_results();
  std::vector<Statement> copies;
  for (const auto& [value, position] : copied_) {
    const bool is_shared = graph_[memory_of(value)].is<Input>();
    copies.push_back(
        {CopyInto{}, {input(position), is_shared ? add(Clone{}, {value_of(value)}, value) : value_of(value)}});
  }
  body_.insert(body_.end(), copies.begin(), copies.end());
  if (updates_ >= 0) body_.push_back({Overwrite{}, {{updates_}}});
  body_.push_back({Return{.is_list = true}, results});
  body_.insert(body_.begin(), opening_.begin(), opening_.end());
  return std::move(body_);
}

}  // namespace kw::host
