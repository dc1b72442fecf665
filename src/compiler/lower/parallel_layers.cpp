#include "compiler/lower/parallel_layers.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "compiler/lower/families.h"
#include "compiler/lower/freezing.h"

namespace kw {

namespace {

constexpr size_t kMostMerged = 8;

bool is_layer(const std::string& target) {
  return target == "aten.linear.default" || target.starts_with("aten.conv1d.") || target.starts_with("aten.conv2d.") ||
         target.starts_with("aten.conv3d.");
}

std::string setting_text(const SourceValue& value) {
  if (const auto* tensor = value.as<TensorId>()) return fmt::format("%{}", tensor->number);
  if (const auto* number = value.as<int64_t>()) return std::to_string(*number);
  if (const auto* items = value.as<std::vector<SourceValue>>()) return join(*items, ",", setting_text);
  return value.as<std::string>() != nullptr ? *value.as<std::string>() : "?";
}

/// A tensor that is there before the first layer runs.
struct Weight {
  Shape shape;
  DType dtype = DType::Float32;
  int fold = -1;
};

/// What layers must agree in. Nothing for one that cannot be merged.
std::optional<std::string> kind_of(const SourceOperator& op, const std::map<int, Weight>& weights,
                                   std::vector<int>& folds) {
  if (!is_layer(op.target) || op.results[0].is_opaque) return std::nullopt;
  std::string kind = fmt::format("{} {}", op.target, name_of(op.precision));
  for (const auto& [name, value, is_keyword, is_default] : op.arguments) {
    if (name == "groups" && setting_text(value) != "1") return std::nullopt;
    if (name != "weight" && name != "bias") {
      kind += " " + setting_text(value);
    } else if (const auto* tensor = value.as<TensorId>()) {
      const auto found = weights.find(tensor->number);
      if (found == weights.end()) return std::nullopt;
      const auto& [shape, dtype, fold] = found->second;
      if (dtype != op.results[0].dtype || (name == "weight" ? shape.size() < 2 : shape.size() != 1) ||
          is_run_time(shape[0]) || shape[0] == 1)
        return std::nullopt;
      if (name == "weight") kind += " " + spelled(Shape(shape.begin() + 1, shape.end()));
      if (fold >= 0) folds.push_back(fold);
    }
  }
  return kind.find('?') == std::string::npos ? std::optional(kind) : std::nullopt;
}

}  // namespace

std::vector<ParallelLayers> parallel_layers(const SourceGraph& source) {
  std::map<int, Weight> weights;
  int next = 0;
  for (const SourceInput& input : source.inputs) weights[next++] = {input.tensor.shape, input.tensor.dtype};
  std::vector<ParallelLayers> groups;
  std::map<std::string, size_t> by_kind;
  for (int position = 0; position < std::ssize(source.operators); ++position) {
    const SourceOperator& op = source.operators[position];
    for (const SourceResult& result : op.results) {
      if (op.target == kFoldedNorm) weights[next] = {result.shape, result.dtype, position};
      ++next;
    }
    std::vector<int> folds;
    const std::optional<std::string> kind = kind_of(op, weights, folds);
    if (!kind) continue;
    if (!by_kind.contains(*kind) || groups[by_kind[*kind]].layers.size() == kMostMerged) {
      by_kind[*kind] = groups.size();
      groups.emplace_back();
    }
    ParallelLayers& group = groups[by_kind[*kind]];
    group.layers.push_back(position);
    group.folds.insert(group.folds.end(), folds.begin(), folds.end());
  }
  std::erase_if(groups, [](const ParallelLayers& group) { return group.layers.size() < 2; });
  return groups;
}

Results lower_as_one(const std::vector<Call>& layers, std::vector<LoweredTensor>& tensors, const Lowering& lowering) {
  std::vector<Value> weights;
  std::vector<Value> biases;
  int64_t total = 0;
  for (const Call& layer : layers) {
    const Value weight = weights.emplace_back(layer.tensor("weight"));
    biases.push_back(layer.has("bias") ? layer.tensor("bias") : weight.constant(0.0).broadcast({weight.extent(0)}));
    total += fixed(weight.extent(0));
  }
  const auto added = [&](NodeId node) {
    tensors.push_back({node, 1});
    return TensorId{static_cast<int>(tensors.size()) - 1};
  };
  const bool has_bias = std::any_of(layers.begin(), layers.end(), [](const Call& it) { return it.has("bias"); });
  SourceOperator wide = layers[0].op();
  for (SourceArgument& argument : wide.arguments) {
    if (argument.name == "weight") argument.value = {added(concatenated(weights, 0, total).id())};
    if (argument.name == "bias" && has_bias) argument.value = {added(concatenated(biases, 0, total).id())};
  }
  const int axis = static_cast<int>(wide.results[0].shape.size()) - (weights[0].rank() - 1);
  wide.results[0].shape[axis] = total;
  const Results whole = lowering({layers[0].builder(), wide, tensors, added(-1).number});
  Results slices;
  int64_t start = 0;
  for (size_t i = 0; i < layers.size() && !whole.empty(); ++i) {
    slices.push_back(whole[0].sliced(axis, start, weights[i].extent(0)));
    start += fixed(weights[i].extent(0));
  }
  return slices;
}

}  // namespace kw
