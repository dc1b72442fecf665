#include "compiler/emit/forward.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"
#include "compiler/emit/host.h"
#include "compiler/plan/frozen.h"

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
    for (NodeId id = 0; id < graph_.size(); ++id) {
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
    const auto is_argument = [&](NodeId id) { return input_at(id).role == InputRole::Argument; };
    std::vector<NodeId> inputs = inputs_where(false);
    std::vector<std::string> arguments;
    if (program_.is_replayed) {
      const auto weights = std::stable_partition(inputs.begin(), inputs.end(), is_argument);
      for (auto it = inputs.begin(); it != weights; ++it) arguments.push_back(names_[*it]);
      open("def launch_all(self, " + join(arguments, ", ") + "):", "    ");
      line("device = " + arguments[0] + ".device");
      write_inputs({weights, inputs.end()});
      write_work();
      inputs.erase(weights, inputs.end());
    }
    open(fmt::format("class {0}New({0}):\n    @inference_only\n    def forward(self{1}{2}):", source_.base_class,
                     source_.parameters.empty() ? "" : ", ", source_.parameters),
         "        ");
    for (const Guard& guard : source_.guards) {
      code_ += call_lines(indent_, "expect", {python_string(guard.expression), guard.expression, guard.literal});
    }
    line(source_.inputs.empty() ? "device = torch.get_default_device()"
                                : "device = " + source_.inputs[0].expression + ".device");
    write_sizes();
    write_inputs(inputs);
    if (program_.is_replayed) {
      line(fmt::format("return replayed(self, [{}]{})", join(arguments, ", "),
                       kept_.empty() ? "" : ", prepared(self, device)"));
    } else {
      write_work();
    }
    return std::move(code_);
  }

 private:
  void open(const std::string& header, const std::string& indent) {
    code_ += "\n\n" + header + "\n";
    indent_ = indent;
  }

  const SourceInput& input_at(NodeId id) const { return source_.inputs[graph_[id].as<Input>()->position]; }

  std::vector<NodeId> inputs_where(bool is_frozen) const {
    std::vector<NodeId> found;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].is<Input>() && frozen_[id] == is_frozen) found.push_back(id);
    }
    return found;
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
    write_inputs(inputs_where(true));
    write_nodes(true);
    code_ += list_lines(indent_, "frozen_weights = ", names_of(inputs_where(true)));
    code_ += list_lines(indent_, "return frozen_weights, ", names_of(kept_));
  }

  void write_work() {
    if (!kept_.empty()) code_ += list_lines(indent_, "", names_of(kept_), " = prepared(self, device)");
    write_nodes(false);
    for (const NodeId view : plan_.returned_views) write_node(view);
    write_results();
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
  std::vector<int64_t> largest_extents() const {
    std::map<int64_t, int64_t> by_sizes;
    const auto add = [&](int64_t count) {
      int64_t& largest = by_sizes[run_time_part(count)];
      largest = std::max(largest, count);
    };
    for (const Kernel& kernel : plan_.kernels) {
      for (const Instance& instance : kernel.space.instances) {
        add(kernel.space.points(instance.own_axes));
        if (instance.is_load) add(element_count(graph_[instance.node].shape));
      }
      for (const NodeId tensor : tensors_written(graph_, kernel)) add(element_count(graph_[tensor].shape));
    }
    std::vector<int64_t> extents;
    for (const auto& entry : by_sizes) {
      const auto outgrows = [&](const auto& other) {
        return other != entry && Index::variable(0, entry.second).stays_below(other.second);
      };
      if (entry.first > 1 && std::none_of(by_sizes.begin(), by_sizes.end(), outgrows)) extents.push_back(entry.second);
    }
    std::sort(extents.begin(), extents.end(), [](int64_t a, int64_t b) { return spelled(a) < spelled(b); });
    return extents;
  }

  void write_sizes() {
    if (source_.sizes.empty()) return;
    for (const RunTimeSize& size : source_.sizes) line(size.name + " = " + size.expression);
    std::vector<std::string> conditions = source_.size_conditions;
    for (const int64_t extent : largest_extents())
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
    const bool is_alias = plan_.aliases.contains(id) && element_count(graph_[id].shape) > 0;
    return is_alias || graph_[owner_of(graph_, id)].is<Library>() ? graph_[id].operands : std::vector<NodeId>{};
  }

  void write_inputs(const std::vector<NodeId>& inputs) {
    for (const NodeId id : inputs) {
      const SourceInput& input = input_at(id);
      const SourceTensor& tensor = input.tensor;
      const std::string dtype = input.opaque_dtype.empty() ? torch_type(tensor.dtype) : "torch." + input.opaque_dtype;
      code_ += call_lines(indent_, names_[id] + " = checked",
                          {python_string(tensor.name), input.expression, python_tuple(tensor.shape), dtype});
    }
  }

  std::string contiguous(NodeId tensor) const {
    const Node& owner = graph_[owner_of(graph_, tensor)];
    return names_[tensor] +
           (owner.is<Input>() || owner.is<Library>() || plan_.aliases.contains(tensor) ? ".contiguous()" : "");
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
      arguments.insert(arguments.end(), call.sizes.begin(), call.sizes.end());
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

  /// Results that would share memory with an input or with each other are copied, before any input is overwritten.
  void write_results() {
    const size_t result_count = graph_.outputs.size() - source_.updates.size();
    std::vector<std::string> values;
    std::set<NodeId> returned;
    Identifiers copies;
    for (const std::string& name : names_) copies.reserve(name);
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      NodeId memory = graph_.outputs[i];
      values.push_back(names_[memory]);
      while (plan_.aliases.contains(memory) && !graph_[memory].operands.empty()) memory = graph_[memory].operands[0];
      if (graph_[memory].is<Input>() || frozen_[memory] || (i < result_count && !returned.insert(memory).second)) {
        const std::string copy = copies.fresh(values.back() + "_copy");
        line(copy + " = " + std::exchange(values.back(), copy) + ".clone()");
      }
    }
    write_updates({values.begin() + static_cast<int>(result_count), values.end()});
    line("return " + filled_in(source_.result, values));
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
  std::string indent_;
  std::string code_;
};

}  // namespace

bool can_replay(const SourceGraph& source, const Graph& graph, const Plan& plan) {
  const auto is_opaque = [](const SourceOperator& op) {
    return std::any_of(op.results.begin(), op.results.end(), [](const SourceResult& it) { return it.is_opaque; });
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

}  // namespace kw
