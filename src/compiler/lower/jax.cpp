#include "compiler/lower/jax.h"

namespace kw {

const Lowering* primitive_lowering(std::string_view target) {
  static const Primitives table = [] {
    Primitives all;
    for (const auto add : {add_jax_elementwise, add_jax_reductions, add_jax_views}) add(all);
    return all;
  }();
  const auto found = table.find(target.substr(target.find('.') + 1));
  return found == table.end() ? nullptr : &found->second;
}

Results call_primitive(const Call& call) {
  const SourceOperator& op = call.op();
  std::vector<NodeId> operands;
  // The capture's own spelling has {0}, {1}, ... for the operands that are not literals, as a Library node has.
  for (const SourceValue& operand : call.list("variables")) operands.push_back(call.tensor(operand).id());
  Node node{Library{op.target, call.text("call"), op.returns_tuple}, operands};
  if (!op.returns_tuple) {
    node.shape = call.shape();
    node.dtype = call.dtype();
  }
  const Value value(call.builder(), call.builder().add(std::move(node)));
  if (!op.returns_tuple) return {value};
  Results parts;
  for (const SourceResult& result : op.results) {
    const Part part{static_cast<int>(parts.size())};
    parts.push_back(value.sibling(call.builder().add({part, {value.id()}, result.shape, result.dtype})));
  }
  return parts;
}

Value operand_at(const Call& call, size_t position) { return call.tensor(call.list("operands").at(position)); }

FixedShape integers_at(const Call& call, std::string_view name, std::initializer_list<size_t> path) {
  const auto* items = call.argument(name).as<std::vector<SourceValue>>();
  if (items == nullptr) return {};
  for (const size_t position : path) items = &std::get<std::vector<SourceValue>>(items->at(position).value);
  FixedShape numbers;
  for (const SourceValue& item : *items) numbers.push_back(std::get<int64_t>(item.value));
  return numbers;
}

void read_spaced(Access& access, size_t axis, const Index& at, Extent extent, int64_t spacing) {
  access.coordinates.at(axis) = at / spacing;
  access.bounds.push_back({at, (fixed(extent) - 1) * spacing + 1});
  access.bounds.push_back({at % spacing, 1});
}

}  // namespace kw
