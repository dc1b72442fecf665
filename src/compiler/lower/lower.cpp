#include "compiler/lower/lower.h"

#include <algorithm>
#include <limits>

#include "compiler/lower/complex.h"
#include "compiler/lower/families.h"
#include "compiler/lower/freezing.h"
#include "compiler/lower/iterations.h"
#include "compiler/lower/jax.h"

namespace kw {

namespace {

const std::map<std::string, Lowering, std::less<>>& lowerings() {
  static const Lowerings table = [] {
    Lowerings all;
    for (const auto add : {add_activations, add_convolutions, add_elementwise, add_factories, add_groups, add_indexing,
                           add_losses, add_matmuls, add_norms, add_orderings, add_pools, add_recurrences,
                           add_reductions, add_resampling, add_scatters, add_special_functions, add_views}) {
      add(all);
    }
    all.add(
        "native_dropout upsample_bicubic2d.vec grid_sampler "
        "grid_sampler_2d grid_sampler_3d affine_grid_generator col2im max_unpool2d max_unpool3d cdist",
        nullptr);
    // PyTorch's decompositions of these give other values than eager.
    all.add("linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor multilabel_margin_loss", nullptr);
    return all;
  }();
  return table.by_target();
}

std::vector<LoweredTensor> survey(const SourceGraph& source) {
  std::vector<LoweredTensor> tensors;
  for (const SourceInput& input : source.inputs)
    tensors.push_back({.is_opaque = !input.opaque_dtype.empty(), .complex = input.complex});
  for (const SourceOperator& op : source.operators) {
    for (const TensorId id : tensors_read_by(op)) ++tensors.at(id.number).readers;
    for (const SourceResult& result : op.results)
      tensors.push_back({.is_opaque = result.is_opaque, .complex = result.complex});
  }
  for (const TensorId id : source.outputs) ++tensors.at(id.number).readers;
  for (const int position : source.updates) tensors.at(position).is_updated = true;
  return tensors;
}

/// Whether every tensor that the operator touches is one that kernels can hold.
bool has_plain_tensors(const Call& call) {
  const SourceOperator& op = call.op();
  for (const TensorId id : tensors_read_by(op)) {
    const LoweredTensor& tensor = call.lowered(id);
    if (tensor.is_opaque) return false;
    if (element_count(call.builder()[tensor.node].shape) == 0 && op.target != "aten.cat.default") return false;
  }
  for (size_t i = 0; i < op.results.size(); ++i) {
    if (i > 0 && !call.wants(i)) continue;
    if (op.results[i].is_opaque || element_count(op.results[i].shape) == 0) return false;
  }
  return !op.results.empty();
}

const Lowering* lowering_of(const std::string& target) {
  if (target.starts_with("jax.")) return primitive_lowering(target);
  static const Lowering folded_norm = lower_folded_norm;
  if (target == kFoldedNorm) return &folded_norm;
  const auto entry =
      lowerings().find(target == "host.attention_among" ? "aten.scaled_dot_product_attention.default" : target);
  return entry != lowerings().end() && entry->second ? &entry->second : nullptr;
}

/// PyTorch makes NaN of what is too large for FP8, where a kernel's cast saturates.
Value converted(Value value, DType dtype) {
  constexpr double kLargestRoundedDown = 464;
  if (dtype != DType::Float8 || value.dtype() == dtype) return value.to(dtype);
  const Value wide = value.to(DType::Float32);
  return where(at_most(map(Op::Abs, wide), kLargestRoundedDown), wide, std::numeric_limits<double>::quiet_NaN())
      .to(dtype);
}

/// An operator's result in its dtype.
Value result_of(const Call& call, Value value, DType dtype) {
  const auto is_other_float = [&](TensorId id) {
    const DType given = call.builder()[call.lowered(id).node].dtype;
    return is_float(given) && given != dtype;
  };
  if (dtype != DType::BFloat16 || value.dtype() != DType::Float32 ||
      std::ranges::any_of(tensors_read_by(call.op()), is_other_float)) {
    return converted(value, dtype);
  }
  return value.sibling(call.builder().add({Map{Op::Cast, Rounding::Implied}, {value.id()}, value.shape(), dtype}));
}

/// The lowering's results, in the captured shapes and dtypes.
Results lowered_by(const Lowering& lowering, const Call& call) {
  Results results = lowering(call);
  for (size_t i = 0; i < call.op().results.size(); ++i) {
    if (!call.wants(i)) continue;
    if (i >= results.size()) return {};
    const SourceResult& captured = call.op().results[i];
    const Value value = result_of(call, results[i], captured.dtype);
    const bool is_whole = element_count(value.shape()) == element_count(captured.shape);
    results[i] = is_whole ? value.reshaped(captured.shape) : value.broadcast(captured.shape);
  }
  return results;
}

Results at_fixed_sizes(const Lowering& lowering, const Call& call) {
  try {
    return lowering(call);
  } catch (const NeedsFixedSize&) {
    return {};
  }
}

Results lower_natively(const Call& call) {
  const Lowering* lowering = lowering_of(call.op().target);
  if (lowering == nullptr || !has_plain_tensors(call)) return {};
  return at_fixed_sizes([&](const Call& it) { return lowered_by(*lowering, it); }, call);
}

class Lowerer {
 public:
  Lowerer(const SourceGraph& source, const std::set<int>& kept, bool keeps_joins, const Lowering& of_target)
      : source_(source), kept_(kept), keeps_joins_(keeps_joins), of_target_(of_target), tensors_(survey(source)) {
    int next = 0;
    for (const SourceInput& input : source.inputs) {
      tensors_[next].node = builder_.add({Input{next}, {}, input.tensor.shape, input.tensor.dtype});
      if (!input.order.empty()) {
        const Coordinates seen = axes_of(input.seen_shape());
        Access stored;
        for (const int axis : input.order) stored.coordinates.push_back(seen[axis]);
        tensors_[next].node = builder_.view(tensors_[next].node, input.seen_shape(), stored);
      }
      ++next;
    }
    for (const SourceOperator& op : source.operators) {
      first_results_.push_back(next);
      next += static_cast<int>(op.results.size());
    }
  }

  Graph run(const std::vector<ParallelLayers>& merged) && {
    std::map<int, const ParallelLayers*> by_first;
    for (const ParallelLayers& group : merged) by_first[group.layers[0]] = &group;
    for (int position = 0; position < std::ssize(source_.operators); ++position) {
      if (const auto group = by_first.find(position); group != by_first.end()) lower_together(*group->second);
      lower_alone(position);
    }
    std::vector<NodeId> outputs;
    for (const TensorId id : source_.outputs) outputs.push_back(tensors_[id.number].node);
    for (size_t i = 0; i < source_.updates.size(); ++i) {
      NodeId& value = outputs[outputs.size() - source_.updates.size() + i];
      const std::vector<int>& order = source_.inputs[source_.updates[i]].order;
      if (!order.empty()) value = builder_.permute(value, order);
    }
    return std::move(builder_).finish(std::move(outputs));
  }

 private:
  Call call_at(int position) { return {builder_, source_.operators[position], tensors_, first_results_[position]}; }

  void lower_alone(int position) {
    if (!done_.insert(position).second) return;
    builder_.set_source(position);
    const Call call = call_at(position);
    const std::string& target = call.op().target;
    if (target == "host.laid_out") {
      tensors_[first_results_[position]].node = call.lowered(tensors_read_by(call.op())[0]).node;
      unmet_layouts_[first_results_[position]] = position;
      complex_.share(first_results_[position], tensors_read_by(call.op())[0]);
      return;
    }
    if (is_loop_mark(call.op())) return keep(position, lower_loop_mark(call, kept_.contains(position)));
    const bool joins =
        keeps_joins_ && (target == "aten.cat.default" || target == "aten.stack.default") && has_plain_tensors(call);
    Results results = joins && !kept_.contains(position) ? lower_as_join(call) : Results();
    if (results.empty() && !kept_.contains(position) && of_target_) results = at_fixed_sizes(of_target_, call);
    if (results.empty() && !kept_.contains(position)) results = lower_natively(call);
    if (results.empty() && !kept_.contains(position))
      results = at_fixed_sizes([&](const Call& it) { return complex_.lower(it, first_results_[position]); }, call);
    if (results.empty() && draws_like_its_operand(call.op()) && has_plain_tensors(call)) {
      const auto layout = unmet_layouts_.find(tensors_read_by(call.op())[0].number);
      if (layout != unmet_layouts_.end())
        results = call_draw(call, source_.operators[layout->second].arguments[1].value);
    }
    if (results.empty()) {
      lay_out_operands(position);
      results = source_.jax ? call_primitive(call) : call_library(call);
    }
    keep(position, results);
  }

  void keep(int position, const Results& results) {
    for (size_t i = 0; i < std::min(results.size(), source_.operators[position].results.size()); ++i)
      tensors_[first_results_[position] + i].node = results[i].id();
  }

  /// Eager's strides are restored only for an operator that is left to PyTorch: a kernel reads any layout.
  void lay_out_operands(int position) {
    for (const TensorId id : tensors_read_by(source_.operators[position])) {
      const auto layout = unmet_layouts_.extract(id.number);
      if (layout.empty()) continue;
      builder_.set_source(layout.mapped());
      tensors_[id.number].node = call_library(call_at(layout.mapped()))[0].id();
    }
    builder_.set_source(position);
  }

  void lower_together(const ParallelLayers& group) {
    for (const int fold : group.folds) lower_alone(fold);
    std::vector<Call> calls;
    for (const int layer : group.layers) {
      calls.push_back(call_at(layer));
      if (kept_.contains(layer) || !has_plain_tensors(calls.back())) return;
    }
    builder_.set_source(group.layers[0]);
    const Results results = lower_as_one(calls, tensors_, lower_natively);
    for (size_t i = 0; i < results.size(); ++i) {
      tensors_[first_results_[group.layers[i]]].node = results[i].id();
      done_.insert(group.layers[i]);
    }
  }

  const SourceGraph& source_;
  const std::set<int>& kept_;
  bool keeps_joins_;
  const Lowering& of_target_;
  Builder builder_;
  std::vector<LoweredTensor> tensors_;
  std::vector<int> first_results_;  ///< by operator
  std::set<int> done_;
  ComplexLowerer complex_{lower_natively};
  std::map<int, int> unmet_layouts_;  ///< by tensor, the operator that would lay it out
};

}  // namespace

Graph lower(const SourceGraph& source, const std::set<int>& keep_in_library, const std::vector<ParallelLayers>& merged,
            bool keeps_joins, const Lowering& of_target) {
  return Lowerer(source, keep_in_library, keeps_joins, of_target).run(merged);
}

std::vector<std::string> whole_operators() {
  std::vector<std::string> targets;
  for (const auto& entry : lowerings()) targets.push_back(entry.first);
  return targets;
}

}  // namespace kw
