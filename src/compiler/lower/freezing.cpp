#include "compiler/lower/freezing.h"

#include <algorithm>
#include <set>

namespace kw {

namespace {

const SourceValue* argument_of(const SourceOperator& op, std::string_view name) {
  const auto found =
      std::find_if(op.arguments.begin(), op.arguments.end(), [&](const SourceArgument& it) { return it.name == name; });
  return found == op.arguments.end() ? nullptr : &found->value;
}

class Folder {
 public:
  explicit Folder(const SourceGraph& source) : source_(source), folded_(source) {
    int next = static_cast<int>(source.inputs.size());
    for (const SourceOperator& op : source.operators) {
      for (const TensorId id : tensors_read_by(op)) readers_[id.number].push_back(&op);
      first_result_[&op] = next;
      next += static_cast<int>(op.results.size());
    }
    for (const TensorId id : source.outputs) readers_[id.number].push_back(nullptr);
  }

  SourceGraph run() && {
    folded_.operators.clear();
    while (moved_.size() < source_.inputs.size()) moved_.push_back({count_++});
    std::set<const SourceOperator*> absorbed;
    for (const SourceOperator& op : source_.operators) {
      SourceOperator copy = op;
      for (SourceArgument& argument : copy.arguments) renumber(argument.value, moved_);
      if (absorbed.contains(&op)) {
        moved_.insert(moved_.end(), op.results.size(), *argument_of(copy, "input")->as<TensorId>());
        continue;
      }
      if (const SourceOperator* norm = foldable_norm(op)) {
        absorbed.insert(norm);
        add_fold(copy, *norm);
      }
      for (size_t i = 0; i < op.results.size(); ++i) moved_.push_back({count_++});
      folded_.operators.push_back(std::move(copy));
    }
    for (TensorId& id : folded_.outputs) id = moved_[id.number];
    return std::move(folded_);
  }

 private:
  bool is_fixed(const SourceOperator& op, std::string_view name) const {
    const auto* id = argument_of(op, name)->as<TensorId>();
    return id == nullptr || source_.is_frozen_input(id->number);
  }

  const SourceOperator* foldable_norm(const SourceOperator& layer) {
    const bool is_linear = layer.target == "aten.linear.default" && layer.results[0].shape.size() == 2;
    const bool is_convolution = layer.target.starts_with("aten.conv") && layer.target.find("d.") == 10;  // conv2d.
    const std::vector<const SourceOperator*>& readers = readers_[first_result_[&layer]];
    if (!(is_linear || is_convolution) || readers.size() != 1 || readers[0] == nullptr) return nullptr;
    const SourceOperator& norm = *readers[0];
    if (norm.target != "aten._native_batch_norm_legit_no_training.default") return nullptr;
    const int results = first_result_[&norm];
    const bool is_fixed_throughout = is_fixed(layer, "weight") && is_fixed(layer, "bias") && is_fixed(norm, "weight") &&
                                     is_fixed(norm, "bias") && is_fixed(norm, "running_mean") &&
                                     is_fixed(norm, "running_var");
    if (!is_fixed_throughout || !readers_[results + 1].empty() || !readers_[results + 2].empty()) return nullptr;
    const SourceResult weight = weight_of(layer);
    const SourceResult& result = layer.results[0];
    return weight.shape.size() == result.shape.size() && weight.dtype == result.dtype ? &norm : nullptr;
  }

  SourceResult weight_of(const SourceOperator& layer) const {
    const SourceInput& input = source_.inputs[argument_of(layer, "weight")->as<TensorId>()->number];
    return {input.seen_shape(), input.tensor.dtype};
  }

  void add_fold(SourceOperator& layer, const SourceOperator& norm) {
    const SourceResult weight = weight_of(layer);
    SourceOperator fold{std::string(kFoldedNorm), norm.name, Precision::Float32, norm.arguments};
    fold.short_name = norm.short_name;
    std::erase_if(fold.arguments, [](const SourceArgument& it) { return it.name == "input"; });
    fold.arguments.push_back({"kernel", *argument_of(layer, "weight")});
    fold.arguments.push_back({"shift", *argument_of(layer, "bias")});
    fold.results = {{weight.shape, weight.dtype}, {{weight.shape[0]}, weight.dtype}};
    folded_.operators.push_back(std::move(fold));
    for (SourceArgument& argument : layer.arguments) {
      if (argument.name == "weight") argument.value = {TensorId{count_}};
      if (argument.name == "bias") argument = {"bias", {TensorId{count_ + 1}}};
    }
    count_ += 2;
  }

  const SourceGraph& source_;
  SourceGraph folded_;
  std::map<int, std::vector<const SourceOperator*>> readers_;  ///< an output has the reader null
  std::map<const SourceOperator*, int> first_result_;
  std::vector<TensorId> moved_;
  int count_ = 0;
};

}  // namespace

Results lower_folded_norm(const Call& call) {
  const DType wide = compute_type(call.dtype());
  Value scale = map(Op::Rsqrt, call.operand("running_var", wide) + call.real("eps"));
  if (call.has("weight")) scale = scale * call.operand("weight", wide);
  Value shift = call.has("shift") ? call.operand("shift", wide) - call.operand("running_mean", wide)
                                  : -call.operand("running_mean", wide);
  shift = call.has("bias") ? shift * scale + call.operand("bias", wide) : shift * scale;
  Shape by_output(call.shape().size(), 1);
  by_output[0] = call.shape()[0];
  return {call.operand("kernel", wide) * scale.reshaped(by_output), shift};
}

SourceGraph with_folded_norms(const SourceGraph& source) { return Folder(source).run(); }

}  // namespace kw
