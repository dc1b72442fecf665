#include <algorithm>
#include <cmath>
#include <optional>

#include "compiler/ir/value.h"
#include "compiler/rewrite/passes.h"

namespace kw {

namespace {

/// operand * constant, operand + constant, or the larger or smaller of the two.
struct WithConstant {
  Op op;
  NodeId operand;
  double constant;
};

std::optional<WithConstant> match(const Builder& builder, const Node& node) {
  if (!node.is<Map>() || !is_float(node.dtype)) return std::nullopt;
  const Op op = node.as<Map>()->op;
  if (op == Op::Neg) return WithConstant{Op::Mul, node.operands[0], -1};
  if (op != Op::Add && op != Op::Sub && op != Op::Mul && op != Op::Max && op != Op::Min) return std::nullopt;
  for (int side = op == Op::Sub ? 1 : 0; side < 2; ++side) {
    const auto* fill = builder[node.operands[side]].as<Fill>();
    if (fill == nullptr || !std::isfinite(as_double(fill->value))) continue;
    const double constant = as_double(fill->value);
    return WithConstant{op == Op::Sub ? Op::Add : op, node.operands[1 - side], op == Op::Sub ? -constant : constant};
  }
  return std::nullopt;
}

/// One constant for both, if that changes no rounding. Two offsets never join: adding and subtracting a large one is
/// how code rounds to whole numbers.
std::optional<double> joined(Op op, double a, double b) {
  if (op == Op::Max || op == Op::Min) return op == Op::Max ? std::max(a, b) : std::min(a, b);
  const auto is_moderate = [](double factor) { return std::abs(factor) > 0x1p-32 && std::abs(factor) < 0x1p32; };
  const auto is_exact = [](double factor) {
    int exponent = 0;
    return std::abs(std::frexp(factor, &exponent)) == 0.5;
  };
  const bool joins = op == Op::Mul && is_moderate(a) && is_moderate(b) && (is_exact(a) || is_exact(b));
  return joins ? std::optional(a * b) : std::nullopt;
}

}  // namespace

Graph fold_constants(const Graph& graph) {
  const auto users = users_of(graph);
  return rebuild(graph, [&](Builder& builder, const Node& node, NodeId old) {
    auto outer = match(builder, node);
    if (!outer) return builder.add(node);
    const auto inner = match(builder, builder[outer->operand]);
    const NodeId old_operand = graph[old].operands[node.operands[0] == outer->operand ? 0 : 1];
    const bool may_join = inner && inner->op == outer->op && users[old_operand].size() == 1;
    const std::optional<double> both = may_join ? joined(outer->op, inner->constant, outer->constant) : std::nullopt;
    if (inner && both) outer = {outer->op, inner->operand, *both};
    const bool is_identity =
        (outer->op == Op::Mul && outer->constant == 1) || (outer->op == Op::Add && outer->constant == 0);
    if (is_identity) return outer->operand;
    return both ? map(outer->op, Value(builder, outer->operand), outer->constant).id() : builder.add(node);
  });
}

}  // namespace kw
