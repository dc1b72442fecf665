#include <gtest/gtest.h>

#include "compiler/anchors/attention/masks.h"
#include "compiler/anchors/contraction/strategy.h"
#include "compiler/fuse/fusion.h"
#include "compiler/targets/cuda/cuda_machine.h"
#include "compiler/targets/cuda/sm90/matmul_layout.h"
#include "random_graph.h"

namespace kw {
namespace {

/// Draws float32 inputs, which the templates and attention need.
class Floats : public RandomGraph {
 public:
  Floats() : RandomGraph(1) { builder.set_source(0); }

  Value drawn(const Shape& shape) {
    Elements& values = inputs.emplace_back();
    for (int64_t i = 0; i < fixed(element_count(shape)); ++i)
      values.emplace_back(static_cast<float>(between(-999, 999)) / 499.0F);
    return {builder, builder.add({Input{static_cast<int>(inputs.size()) - 1}, {}, shape})};
  }

  /// a times b transposed.
  Value product(Value a, Value b) {
    const Coordinates at = axes_of(Shape{a.extent(0), b.extent(0), a.extent(1)});
    const Contract how{{a.extent(1)}, {{at[0], at[2]}}, {{at[1], at[2]}}};
    return a.sibling(builder.contract(a.id(), b.id(), {a.extent(0), b.extent(0)}, how));
  }
};

void expect_close(const Graph& a, const Graph& b, const std::vector<Elements>& inputs) {
  const Elements first = evaluate(a, inputs)[0];
  const Elements second = evaluate(b, inputs)[0];
  ASSERT_EQ(first.size(), second.size());
  for (size_t i = 0; i < first.size(); ++i) EXPECT_NEAR(as_double(first[i]), as_double(second[i]), 5e-6) << i;
}

TEST(Hopper, OnlyTheSmallerOperandOfAFloat32MatmulIsPacked) {
  Floats floats;
  const Value x = floats.drawn({6, 16});
  const NodeId result = floats.product(x, floats.drawn({20, 16})).id();
  const Graph plain = std::move(floats.builder).finish({result});
  const Graph split = apply_strategies(plain, *cuda_machine(chip_named("h100"), CudaUse::WhereFaster),
                                       {{0, std::string(kCudaStrategy)}});
  verify(split);
  expect_close(plain, split, floats.inputs);
  const Plan plan =
      fuse(split, *cuda_machine(chip_named("h100"), CudaUse::WhereFaster), [](const Recomputable&) { return false; });
  const auto layout = sm90::matmul_layout(split, plan.kernels.back().space).value_or(sm90::MatmulLayout{});
  ASSERT_EQ(layout.operands.size(), 3);
  EXPECT_TRUE(split[layout.operands[0].tensor].is<Input>());
  EXPECT_EQ(layout.shape.rows, 20);
}

TEST(Attention, ACausalMaskIsFoundWithItsDiagonalAndScale) {
  for (const int64_t diagonal : {-1, 0, 2}) {
    Floats floats;
    const Value q = floats.drawn({7, 4});
    const Value scores = floats.product(q, floats.drawn({9, 4})) * 0.5;
    const Coordinates at = axes_of(scores.shape());
    const Value seen = holds(floats.builder, {at[0] + diagonal - at[1], 100}, scores.shape());
    const Value logits = where(seen, scores, -3.4e38);
    const Value pair = logits.reduced(Reducer::Softmax, {1});
    const Value weights = map(Op::Exp, logits - pair.part(0)) * (1 / pair.part(1));
    const NodeId result = floats.product(weights, floats.drawn({5, 9})).id();
    const Graph plain = std::move(floats.builder).finish({result});
    const Graph fused = with_attention(plain, [](const Node&) { return true; });
    verify(fused);
    expect_close(plain, fused, floats.inputs);
    const Plan plan =
        fuse(fused, *cuda_machine(chip_named("h100"), CudaUse::WhereFaster), [](const Recomputable&) { return false; });
    ASSERT_EQ(plan.kernels.size(), 1);
    const AttentionParts parts = find_attention(fused, plan.kernels[0].space).value_or(AttentionParts{});
    // With a negative diagonal the first query sees no key, and a finite mask then weighs them all alike.
    EXPECT_EQ(parts.causality.value_or(Causality{.diagonal = -1}).diagonal, diagonal);
    EXPECT_EQ(find_masks(fused, plan.kernels[0].space, parts).scale, diagonal < 0 ? std::nullopt : std::optional(0.5));
  }
}

}  // namespace
}  // namespace kw
