#include "compiler/host/forward.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/text.h"
#include "compiler/fuse/frozen.h"
#include "compiler/host/host.h"

namespace kw {

namespace {

/// Memory is given back early only where there is enough of it to matter.
constexpr int64_t kSmallestFreed = int64_t{1} << 20;
constexpr size_t kFewestReplayed = 3;
constexpr size_t kFewestCopiedTogether = 3;
/// Kernels index with 32 bits wherever sizes are not fixed. This leaves room for a tile that overhangs.
constexpr int64_t kMostElements = 2'000'000'000;

class Forward {
 public:
  Forward(const HostProgram& program, const Chip& chip)
      : program_(program),
        source_(program.source),
        graph_(program.graph),
        plan_(program.plan),
        names_(program.names.tensors),
        chip_(chip),
        frozen_(frozen_nodes(source_, graph_)) {
    for (size_t i = 0; i < plan_.kernels.size(); ++i) kernel_at_[plan_.kernels[i].root] = i;
    const auto keep = [&](NodeId tensor) {
      if (frozen_[tensor]) kept_.insert(tensor);
    };
    for (const RunTimeSize& size : source_.sizes) locals_.reserve(size.name);
    for (const SourceInput& input : source_.inputs) locals_.reserve(input.tensor.name);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      locals_.reserve(names_[id]);
      if (const Input* input = graph_[id].as<Input>()) read_inputs_.insert(input->position);
      for (const NodeId tensor : reads(id)) {
        last_read_[tensor] = id;
        if (!frozen_[id]) keep(tensor);
      }
    }
    for (const NodeId output : graph_.outputs) {
      keep(output);
      last_read_.erase(output);
    }
    for (const NodeId view : plan_.returned_views) last_read_.erase(graph_[view].operands[0]);
    for (const NodeId tensor : kept_) last_read_.erase(tensor);
  }

  std::string write() && {
    if (!kept_.empty()) write_preparation();
    const std::vector<std::string> arguments = program_.is_replayed ? write_launch_all() : std::vector<std::string>{};
    open(fmt::format("class {0}New({0}):\n    @inference_only\n    def forward(self{1}{2}):", source_.base_class,
                     source_.parameters.empty() ? "" : ", ", source_.parameters),
         "        ");
    const bool checks_while_replaying = program_.is_replayed && is_pure();
    const bool is_watched = !source_.built_for.empty() || !kept_.empty() || program_.is_replayed;
    for (const Guard& guard : source_.guards) {
      code_ += call_lines(indent_, "expect", {python_string(guard.expression), guard.expression, guard.literal});
    }
    if (is_watched && !checks_while_replaying) line("watched(self, BUILT_FOR)");
    line(source_.inputs.empty() ? "device = torch.get_default_device()"
                                : "device = " + source_.inputs[0].expression + ".device");
    write_sizes();
    write_inputs(
        [&](int position) { return is_argument(position) || !(program_.is_replayed || is_prepared(position)); });
    for (const std::string& check : source_.checks) line(check);
    if (!program_.is_replayed) {
      write_return(write_work());
      return std::move(code_);
    }
    std::vector<std::string> results;
    for (size_t i = 0; i < result_count(); ++i) results.push_back(locals_.fresh(names_[graph_.outputs[i]] + "_copy"));
    code_ += list_lines(indent_, "", results,
                        fmt::format(" = replayed(launch_all, self, [{}], {})", join(arguments, ", "),
                                    checks_while_replaying ? "BUILT_FOR" : "None"));
    write_return(results);
    return std::move(code_);
  }

 private:
  void open(const std::string& header, const std::string& indent) {
    code_ += "\n\n" + header + "\n";
    indent_ = indent;
  }

  size_t result_count() const { return graph_.outputs.size() - source_.updates.size(); }
  bool is_argument(int position) const { return source_.inputs[position].role == InputRole::Argument; }
  bool is_prepared(int position) const { return !kept_.empty() && source_.is_frozen_input(position); }

  /// Whether a call that turns out to be refused would have done no harm by running.
  bool is_pure() const {
    return source_.updates.empty() && source_.assignments.empty() &&
           std::none_of(source_.operators.begin(), source_.operators.end(),
                        [](const SourceOperator& op) { return op.is_random; });
  }

  template <class Tensors>
  std::vector<std::string> names_of(const Tensors& tensors) const {
    std::vector<std::string> names;
    for (const NodeId tensor : tensors) names.push_back(names_[tensor]);
    return names;
  }

  void write_preparation() {
    open("def prepare_weights(self, device):", "    ");
    line(R"("""The frozen weights, and all that forward needs of what follows from them alone.""")");
    write_inputs([&](int position) { return is_prepared(position); });
    write_nodes(true);
    code_ += list_lines(indent_, "return ", names_of(kept_));
  }

  /// Gives its parameters.
  std::vector<std::string> write_launch_all() {
    std::vector<std::string> arguments;
    for (const int position : read_inputs_) {
      if (is_argument(position)) arguments.push_back(source_.inputs[position].tensor.name);
    }
    open("def launch_all(self, " + join(arguments, ", ") + "):", "    ");
    line("device = " + arguments[0] + ".device");
    write_inputs([&](int position) { return !is_argument(position) && !is_prepared(position); });
    const std::vector<std::string> results = write_work();
    code_ += list_lines(indent_, "return ", results);
    return arguments;
  }

  /// Gives Python for the results.
  std::vector<std::string> write_work() {
    if (!kept_.empty()) code_ += list_lines(indent_, "", names_of(kept_), " = prepared(prepare_weights, self, device)");
    write_nodes(false);
    for (const NodeId view : plan_.returned_views) write_node(view);
    std::vector<std::string> values = own_outputs();
    write_updates({values.begin() + static_cast<int>(result_count()), values.end()});
    values.resize(result_count());
    return values;
  }

  /// The result may be an attribute's value from before it is assigned.
  void write_return(const std::vector<std::string>& results) {
    const std::string result = filled_in(source_.result, results);
    if (source_.assignments.empty()) return line("return " + result);
    const std::string name = locals_.fresh("result");
    line(name + " = " + result);
    const auto& all = source_.assignments;
    line(join(all, ", ", [](const AssignedAttribute& it) { return it.target; }) + " = " +
         join(all, ", ", [&](const AssignedAttribute& it) { return filled_in(it.value, results); }));
    line("return " + name);
  }

  void write_nodes(bool is_frozen) {
    if (!plan_.kernels.empty()) {
      line(fmt::format(R"(with torch.{0}.device(device.index if device.type == "{0}" else -1):)",
                       chip_.npu ? "npu" : "cuda"));
      indent_ += "    ";
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (frozen_[id] != is_frozen || plan_.returned_views.contains(id)) continue;
      write_node(id);
      free_after(id);
    }
  }

  /// Of the extents that kernels count up to, those that no other is a multiple of.
  std::vector<Extent> largest_extents() const {
    std::map<Extent, Extent, ExtentOrder> by_sizes;
    const auto add = [&](Extent count) {
      Extent& largest = by_sizes[count.run_time_part()];
      if (count.factor() > largest.factor()) largest = count;
    };
    for (const Kernel& kernel : plan_.kernels) {
      for (const Instance& instance : kernel.space.instances) {
        add(kernel.space.points(instance.own_axes));
        if (instance.is_load) add(element_count(graph_[instance.node].shape));
      }
      for (const NodeId tensor : tensors_written(graph_, kernel)) add(element_count(graph_[tensor].shape));
    }
    std::vector<Extent> extents;
    for (const auto& entry : by_sizes) {
      const auto outgrows = [&](const auto& other) {
        return other != entry && Index::variable(0, entry.second).stays_below(other.second);
      };
      if (entry.first != 1 && std::none_of(by_sizes.begin(), by_sizes.end(), outgrows)) extents.push_back(entry.second);
    }

    return extents;
  }

  void write_sizes() {
    if (source_.sizes.empty()) return;
    for (const RunTimeSize& size : source_.sizes) line(size.name + " = " + size.expression);
    std::vector<std::string> conditions = source_.size_conditions;
    for (const Extent extent : largest_extents())
      conditions.push_back(fmt::format("{} <= {}", spelled(extent), kMostElements));
    for (const std::string& condition : conditions)
      code_ += call_lines(indent_, "require", {condition, python_string(condition)});
  }

  void line(const std::string& text) { code_ += indent_ + text + "\n"; }

  /// The tensors that the statement for a node reads.
  std::vector<NodeId> reads(NodeId id) const {
    if (const auto kernel = kernel_at_.find(id); kernel != kernel_at_.end())
      return tensors_read(graph_, plan_.kernels[kernel->second]);
    if (graph_[id].is<Filled>()) return {graph_[id].operands[0]};
    const bool is_alias = plan_.aliases.contains(id) && element_count(graph_[id].shape) != 0;
    return is_alias || graph_[owner_of(graph_, id)].is<Library>() ? graph_[id].operands : std::vector<NodeId>{};
  }

  /// One that no kernel reads is checked all the same: its shape may be in the graph, or a view of it in the result.
  void write_inputs(const std::function<bool(int position)>& is_wanted) {
    for (int position = 0; position < std::ssize(source_.inputs); ++position) {
      const auto& [tensor, expression, opaque_dtype, role] = source_.inputs[position];
      const bool is_read = read_inputs_.contains(position);
      if (!is_wanted(position) || (!is_read && role == InputRole::Other)) continue;
      const std::string dtype = opaque_dtype.empty() ? torch_type(tensor.dtype) : "torch." + opaque_dtype;
      code_ += call_lines(indent_, is_read ? tensor.name + " = checked" : "checked",
                          {python_string(role == InputRole::Argument ? expression : tensor.name), expression,
                           python_tuple(tensor.shape), dtype});
    }
  }

  bool may_have_strides(NodeId tensor) const {
    const Node& owner = graph_[owner_of(graph_, tensor)];
    return owner.is<Input>() || owner.is<Library>() || plan_.aliases.contains(tensor);
  }

  std::string contiguous(NodeId tensor) const {
    return names_[tensor] + (may_have_strides(tensor) ? ".contiguous()" : "");
  }

  std::string alias_text(const Node& node) const {
    const std::string shape = python_tuple(node.shape);
    if (element_count(node.shape) == 0 || node.is<Blank>())
      return fmt::format("torch.empty({}, dtype={}, device=device)", shape, torch_type(node.dtype));
    const NodeId operand = node.operands[0];
    if (node.is<Filled>()) return names_[operand];
    const Index offset = flatten(node.as<View>()->access.coordinates, graph_[operand].shape);
    const bool takes_all = element_count(node.shape) == element_count(graph_[operand].shape);
    if (takes_all && offset == flatten(axes_of(node.shape), node.shape))
      return fmt::format("{}.reshape({})", names_[operand], shape);
    Shape strides;
    for (size_t axis = 0; axis < node.shape.size(); ++axis) strides.push_back(offset.factor_of(static_cast<int>(axis)));
    const std::string start = offset.constant() == 0 ? "" : fmt::format(".view(-1)[{}:]", offset.constant());
    return fmt::format("{}{}.as_strided({}, {})", contiguous(operand), start, shape, python_tuple(strides));
  }

  void write_node(NodeId id) {
    const Node& node = graph_[id];
    const auto name = [&](NodeId tensor) { return graph_[tensor].is<Slot>() ? "_" : names_[tensor]; };
    if (const auto found = kernel_at_.find(id); found != kernel_at_.end()) {
      std::vector<std::string> arguments;
      for (const NodeId tensor : reads(id)) arguments.push_back(contiguous(tensor));
      if (arguments.empty()) arguments.emplace_back("torch.empty(0, device=device)");
      const StepCall& call = program_.calls[found->second];
      for (const Extent size : call.sizes) arguments.push_back(spelled(size));
      const std::string results = join(tensors_written(graph_, plan_.kernels[found->second]), ", ", name);
      code_ += call_lines(indent_, results + " = " + call.function, arguments);
    } else if (plan_.aliases.contains(id)) {
      line(names_[id] + " = " + alias_text(node));
    } else if (const Library* library = node.as<Library>()) {
      std::vector<std::string> operands;
      for (const NodeId operand : node.operands) operands.push_back(names_[operand]);
      line(names_[id] + " = " + filled_in(library->call, operands));
    } else if (graph_[owner_of(graph_, id)].is<Library>()) {
      line(fmt::format("{} = {}[{}]", names_[id], names_[node.operands[0]], node.as<Part>()->position));
    }
  }

  void free_after(NodeId id) {
    std::set<std::string> freed;
    for (const NodeId tensor : reads(id)) {
      const auto last = last_read_.find(tensor);
      const Library* library = graph_[tensor].as<Library>();
      const bool is_large = typical(element_count(graph_[tensor].shape)) >= kSmallestFreed ||
                            (library != nullptr && library->returns_tuple);
      if (last != last_read_.end() && last->second == id && is_large && !graph_[tensor].is<Input>())
        freed.insert(names_[tensor]);
    }
    if (!freed.empty() && id + 1 < graph_.size()) line("del " + join(freed, ", "));
  }

  /// The tensor whose memory it may be a view of.
  NodeId memory_of(NodeId tensor) const {
    const Node& node = graph_[owner_of(graph_, tensor)];
    const bool is_view =
        plan_.aliases.contains(tensor) || (node.is<Library>() && source_.operators[node.source].is_view);
    return is_view && !node.operands.empty() ? memory_of(node.operands[0]) : tensor;
  }

  /// The outputs, each contiguous and in memory of its own. Those that must be copied are, before any input changes.
  std::vector<std::string> own_outputs() {
    std::vector<std::string> values;
    std::set<NodeId> returned;
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      const NodeId output = graph_.outputs[i];
      const NodeId memory = memory_of(output);
      const bool is_result = i < result_count();
      const bool is_shared =
          graph_[memory].is<Input>() || frozen_[memory] || (is_result && !returned.insert(memory).second);
      values.push_back(names_[output]);
      if (is_shared) {
        values.back() = locals_.fresh(names_[output] + "_copy");
        line(values.back() + " = " + names_[output] + ".clone(memory_format=torch.contiguous_format)");
      } else if (is_result && may_have_strides(output) && !is_opaque(source_.outputs[i])) {
        line(values.back() + " = " + contiguous(output));
      }
    }
    return values;
  }

  bool is_opaque(TensorId id) const {
    auto number = id.number - std::ssize(source_.inputs);
    for (const SourceOperator& op : source_.operators) {
      if (number >= 0 && number < std::ssize(op.results)) return op.results[number].is_opaque;
      number -= std::ssize(op.results);
    }
    return false;
  }

  /// Many buffers of one dtype are overwritten by one launch.
  void write_updates(const std::vector<std::string>& values) {
    const auto is_buffer = [&](size_t i) { return source_.inputs[source_.updates[i]].role == InputRole::Weight; };
    const auto target = [&](size_t i) { return source_.inputs[source_.updates[i]].expression; };
    std::map<DType, std::vector<size_t>> buffers;
    for (size_t i = 0; i < values.size(); ++i) {
      if (is_buffer(i) && chip_.is_gpu()) buffers[source_.inputs[source_.updates[i]].tensor.dtype].push_back(i);
    }
    std::erase_if(buffers, [](const auto& entry) { return entry.second.size() < kFewestCopiedTogether; });
    for (size_t i = 0; i < values.size(); ++i) {
      if (!is_buffer(i) || !buffers.contains(source_.inputs[source_.updates[i]].tensor.dtype))
        line(fmt::format("{}.copy_({})", target(i), values[i]));
    }
    for (const auto& [dtype, positions] : buffers) {
      line("copy_all(");
      for (const size_t i : positions) line(fmt::format("    ({}, {}),", target(i), values[i]));
      line(")");
    }
  }

  const HostProgram& program_;
  const SourceGraph& source_;
  const Graph& graph_;
  const Plan& plan_;
  const std::vector<std::string>& names_;
  const Chip& chip_;
  std::vector<bool> frozen_;
  std::set<NodeId> kept_;  ///< the frozen tensors that a call reads
  std::map<NodeId, size_t> kernel_at_;
  std::map<NodeId, NodeId> last_read_;
  std::set<int> read_inputs_;
  Identifiers locals_;
  std::string indent_;
  std::string code_;
};

}  // namespace

bool can_replay(const SourceGraph& source, const Graph& graph, const Plan& plan) {
  const auto is_opaque = [](const SourceOperator& op) {
    // A graph reads a copy of each argument, without the memory around it.
    return op.target == "host.strided_view" ||
           std::any_of(op.results.begin(), op.results.end(), [](const SourceResult& it) { return it.is_opaque; });
  };
  const auto is_loose = [](const SourceInput& it) { return it.role == InputRole::Other; };
  const auto updates_argument = [&](int position) { return source.inputs[position].role == InputRole::Argument; };
  const auto is_read_argument = [&](const Node& it) {
    return it.is<Input>() && source.inputs[it.as<Input>()->position].role == InputRole::Argument;
  };
  const auto calls =
      std::count_if(graph.nodes.begin(), graph.nodes.end(), [](const Node& it) { return it.is<Library>(); });
  return plan.kernels.size() + calls >= kFewestReplayed && !source.jax && source.sizes.empty() &&
         std::any_of(graph.nodes.begin(), graph.nodes.end(), is_read_argument) &&
         std::none_of(source.inputs.begin(), source.inputs.end(), is_loose) &&
         std::none_of(source.operators.begin(), source.operators.end(), is_opaque) &&
         std::none_of(source.updates.begin(), source.updates.end(), updates_argument);
}

std::string module_class(const HostProgram& program, const Chip& chip) { return Forward(program, chip).write(); }

std::string built_for_table(const HostProgram& program, const std::string& module) {
  if (module.find("BUILT_FOR") == std::string::npos) return "";
  std::string entries;
  for (const WatchedPart& part : program.source.built_for)
    entries += dict_lines("    ", part.path + ": ", part.settings, ",");
  return "\n\n# What each part of the module was when the kernels were built.\nBUILT_FOR = {" +
         (entries.empty() ? "'': {}" : "\n" + entries) + "}\n";
}

}  // namespace kw
