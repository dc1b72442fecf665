#include "compiler/lower/any_size.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "compiler/lower/lower.h"

namespace kw {

namespace {

/// The text of each operator, lowered alone. None where that fails.
std::vector<std::optional<std::string>> lowered_alone(const SourceGraph& source) {
  std::vector<SourceResult> types;
  for (const SourceInput& input : source.inputs)
    types.push_back({input.tensor.shape, input.tensor.dtype, !input.opaque_dtype.empty()});
  std::set<int> wanted;
  for (const TensorId id : source.outputs) wanted.insert(id.number);
  for (const SourceOperator& op : source.operators) {
    for (const TensorId id : tensors_read_by(op)) wanted.insert(id.number);
  }
  std::vector<std::optional<std::string>> texts;
  for (const SourceOperator& op : source.operators) {
    SourceGraph alone{.operators = {op}};
    std::vector<TensorId> moved(types.size());
    for (const TensorId id : tensors_read_by(op)) {
      const SourceResult& type = types[id.number];
      moved[id.number] = {static_cast<int>(alone.inputs.size())};
      alone.inputs.push_back({{"", type.shape, type.dtype}, "", type.is_opaque ? "opaque" : ""});
    }
    for (SourceArgument& argument : alone.operators[0].arguments) renumber(argument.value, moved);
    for (size_t i = 0; i < op.results.size(); ++i) {
      if (wanted.contains(static_cast<int>(types.size())))
        alone.outputs.push_back({static_cast<int>(alone.inputs.size() + i)});
      types.push_back(op.results[i]);
    }
    try {
      const Graph graph = lower(alone);
      verify(graph);
      texts.emplace_back(to_string(graph));
    } catch (const InternalError&) {
      texts.emplace_back();
    }
  }
  return texts;
}

}  // namespace

std::set<int> size_bound_operators(const SourceGraph& source,
                                   const std::function<SourceGraph(const SourceGraph&)>& prepared) {
  const auto texts_from = [&](int64_t least, bool descends) {
    std::vector<RunTimeSize> sizes = source.sizes;
    if (descends) std::reverse(sizes.begin(), sizes.end());
    const SizeScope scope(sizes, source.fixed_numbers, least);
    return lowered_alone(prepared(at_stand_ins(source)));
  };
  const auto small = texts_from(601, true);
  const auto large = texts_from(1789, false);
  std::set<int> bound;
  for (size_t i = 0; i < small.size(); ++i) {
    if (!small[i] || small[i] != large[i]) bound.insert(static_cast<int>(i));
  }
  return bound;
}

}  // namespace kw
