#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "base/error.h"
#include "compiler/anchors/contraction/strategy.h"
#include "compiler/anchors/kinds.h"
#include "compiler/fuse/fusion.h"
#include "compiler/ir/evaluate.h"
#include "compiler/ir/tile_builder.h"
#include "compiler/ir/value.h"
#include "compiler/targets/ascend/ascend_machine.h"
#include "compiler/targets/triton/triton_machine.h"
#include "compiler/tile/schedule.h"

namespace kw {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

const Chip& h100() { return chip_named("h100"); }

TritonMachine triton() { return {h100(), gpu_traits(h100())}; }

Value input(Builder& builder, int position, Shape shape) {
  builder.set_source(0);
  return {builder, builder.add({Input{position}, {}, std::move(shape)})};
}

Value matmul(Builder& builder, int64_t rows, int64_t depth, int64_t columns) {
  const Value x = input(builder, 0, {rows, depth});
  const Value w = input(builder, 1, {columns, depth});
  const Coordinates at = axes_of(Shape{rows, columns, depth});
  return x.sibling(builder.contract(x.id(), w.id(), {rows, columns}, {{depth}, {{at[0], at[2]}}, {{at[1], at[2]}}}));
}

/// One-dimensional, with padding on both sides.
Value convolution(Builder& builder, const Shape& image, int64_t filters, int64_t taps, int64_t stride,
                  int64_t padding) {
  const Value x = input(builder, 0, image);
  const Value w = input(builder, 1, {filters, image[1], taps});
  const Shape shape{image[0], filters, (fixed(image[2]) + 2 * padding - taps) / stride + 1};
  const Coordinates at = axes_of(Shape{shape[0], shape[1], shape[2], taps, image[1]});
  const Index position = at[2] * stride + at[3] - padding;
  const Contract how{{taps, image[1]}, {{at[0], at[4], position}, {{position, image[2]}}}, {{at[1], at[4], at[3]}}};
  return x.sibling(builder.contract(x.id(), w.id(), shape, how));
}

Value softmax(Value x, int axis) {
  const Value statistics = x.reduced(Reducer::Softmax, {axis});
  return map(Op::Exp, x - statistics.part(0)) / statistics.part(1);
}

Plan plan_of(const Graph& graph, bool recomputes = false) {
  return fuse(graph, triton(), [&](const Recomputable&) { return recomputes; });
}

size_t contractions_in(const Graph& graph, const Kernel& kernel) {
  return computed<Contract>(graph, kernel.space).size();
}

TEST(Fusion, AShortSoftmaxJoinsItsMatmul) {
  Builder builder;
  const NodeId result = softmax(matmul(builder, 65536, 512, 128), 1).id();
  const Graph graph = std::move(builder).finish({result});
  const Plan plan = plan_of(graph);
  ASSERT_EQ(plan.kernels.size(), 1);
  EXPECT_EQ(contractions_in(graph, plan.kernels[0]), 1);
}

TEST(Fusion, ALongSoftmaxStaysApartAndSaysWhy) {
  Builder builder;
  const NodeId result = softmax(matmul(builder, 1024, 512, 8192), 1).id();
  const Plan plan = plan_of(std::move(builder).finish({result}));
  ASSERT_EQ(plan.kernels.size(), 2);
  ASSERT_EQ(plan.refused.size(), 1);
  EXPECT_THAT(plan.refused[0].reason, HasSubstr("does not fit in one tile"));
}

TEST(Fusion, AConvolutionThatIsOnlyReducedIsNeverStored) {
  Builder builder;
  const NodeId result = map(Op::Tanh, convolution(builder, {64, 8, 65536}, 32, 3, 1, 1)).sum({2}).id();
  const Graph graph = std::move(builder).finish({result});
  const Plan plan = plan_of(graph);
  ASSERT_EQ(plan.kernels.size(), 1);
  EXPECT_EQ(tensors_written(graph, plan.kernels[0]), graph.outputs);
  const std::vector<Tiling> tilings = schedules_for(graph, plan.kernels[0], plan.kernels[0].space, h100())[0].tilings;
  EXPECT_TRUE(std::any_of(tilings.begin(), tilings.end(),
                          [](const Tiling& it) { return it.group.is_reduced && it.parts() > 1; }));
}

TEST(Fusion, ANormsStatisticsAreTakenInTheEpilogue) {
  Builder builder;
  const Value y = convolution(builder, {64, 8, 65536}, 32, 3, 1, 1);
  const NodeId result = (y - y.reduced(Reducer::Moments, {0, 2}).part(0)).id();
  const Graph graph = std::move(builder).finish({result});
  for (const bool recomputes : {false, true}) {
    const Plan plan = plan_of(graph, recomputes);
    ASSERT_EQ(plan.kernels.size(), 2);
    EXPECT_EQ(contractions_in(graph, plan.kernels[0]), 1);
    EXPECT_EQ(plan.kernels[0].side_outputs.size(), recomputes ? 0 : 1);
    EXPECT_EQ(contractions_in(graph, plan.kernels[1]), recomputes ? 1 : 0);
  }
}

TEST(Fusion, CrossedReductionsShareAKernelOnlyIfItsTileHasAllTheirAxes) {
  Builder builder;
  const Value x = input(builder, 0, {8, 8, 8, 8});
  const NodeId result = (x - x.sum({0, 2}) * x.sum({1, 3})).id();
  const Graph graph = std::move(builder).finish({result});
  EXPECT_EQ(plan_of(graph).kernels.size(), 1);

  const Chip& npu = chip_named("910b1");
  const Plan plan =
      fuse(graph, *ascend_machine(npu, npu.npu.value_or(NpuLimits{})), [](const Recomputable&) { return false; });
  ASSERT_EQ(plan.kernels.size(), 2);
  EXPECT_THAT(plan.refused.at(0).reason, HasSubstr("repeated at every step"));
}

TEST(Strategy, ThinShapesNeedNoTensorCores) {
  Builder builder;
  const NodeId result = matmul(builder, 4096, 4096, 1).id();
  const Graph graph = std::move(builder).finish({result});
  EXPECT_EQ(strategies_for(graph, graph.outputs[0], triton()), std::vector<std::string>{"fma"});
}

std::vector<Elements> draw_inputs(const Graph& graph, std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<Elements> inputs(2);
  for (const Node& node : graph.nodes) {
    if (!node.is<Input>()) continue;
    for (int64_t i = 0; i < fixed(element_count(node.shape)); ++i)
      inputs[node.as<Input>()->position].emplace_back(double{normal(random)});
  }
  return inputs;
}

void expect_same(const Graph& original, const Graph& changed, const std::vector<Elements>& inputs) {
  verify(changed);
  const Elements wanted = evaluate(original, inputs)[0];
  const Elements found = evaluate(changed, inputs)[0];
  ASSERT_EQ(found.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (std::isfinite(as_double(wanted[i]))) {
      ASSERT_NEAR(as_double(found[i]), as_double(wanted[i]), 4e-6 * (1 + std::abs(as_double(wanted[i]))));
    } else {
      ASSERT_EQ(as_double(found[i]), as_double(wanted[i]));
    }
  }
}

TEST(Strategy, EveryOneKeepsARandomConvolutionsValue) {
  std::mt19937 random(1);
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  };
  std::set<std::string> tried;
  for (int round = 0; round < 12; ++round) {
    Builder builder;
    const Shape image{2, between(2, 5), between(33, 70)};
    const int64_t taps = between(3, 5);
    const int64_t stride = between(1, 2);
    const NodeId result = convolution(builder, image, 16, taps, stride, between(0, 2)).id();
    const Graph graph = std::move(builder).finish({result});
    std::vector<Elements> inputs = draw_inputs(graph, random);
    if (round % 3 == 0) inputs[0][20] = std::numeric_limits<double>::infinity();
    for (const std::string& strategy : strategies_for(graph, graph.outputs[0], triton())) {
      SCOPED_TRACE(strategy + " of " + to_string(graph));
      tried.insert(strategy);
      expect_same(graph, apply_strategies(graph, triton(), {{0, strategy}}), inputs);
    }
  }
  EXPECT_EQ(tried, (std::set<std::string>{"direct", "packed", "packed2", "packed4", "packed8"}));
}

TEST(Strategy, PackingSurvivesRowsThatFloat16CannotHold) {
  Builder builder;
  const NodeId result = matmul(builder, 32, 16, 32).id();
  const Graph graph = std::move(builder).finish({result});
  ASSERT_THAT(strategies_for(graph, graph.outputs[0], triton()), Contains("packed"));
  std::mt19937 random(2);
  std::vector<Elements> inputs = draw_inputs(graph, random);
  for (size_t i = 0; i < inputs[0].size(); i += 2) {
    inputs[0][i] = as_double(inputs[0][i]) * 0x1p60;
    inputs[1][i] = as_double(inputs[1][i]) * 0x1p-60;
  }
  expect_same(graph, apply_strategies(graph, triton(), {{0, "packed"}}), inputs);
}

TEST(TileBuilder, MovesInvariantsOutOfLoopsAndDropsWhatIsUnused) {
  tile::Builder builder;
  const int buffer = builder.buffer({"x", {4, 64}});
  const Index lane = builder.lanes(64, 0, 1, "lane");
  const Index step = builder.open_loop(builder.constant(int64_t{4}, DType::Int32), 4, "step", {});
  const tile::Value first = builder.load(buffer, {0, lane}, {});
  builder.apply(Op::Exp, {first});
  builder.store(buffer, {step, lane}, {}, first);
  builder.close_loop();
  const tile::Program program = std::move(builder).finish();
  tile::verify(program);
  EXPECT_EQ(tile::to_string(program),
            "grid 1, 4 warps, 1 stages\n"
            "@0: float32[4, 64]\n"
            "%0: int32[64] = lanes ()\n"
            "%1: int32[] = constant 4 ()\n"
            "%3: float32[64] = load @0[%0] else 0 ()\n"
            "%2: int32[] = loop (%1)\n"
            "  store @0[%2 * 64 + %0] (%3)\n");
}

TEST(TileVerifier, RefusesATileThatIsNoPowerOfTwo) {
  tile::Builder builder;
  const int buffer = builder.buffer({"x", {48}});
  builder.store(buffer, {builder.lanes(48, 0, 1, "lane")}, {}, builder.constant(0.0, DType::Float32));
  EXPECT_THROW(tile::verify(std::move(builder).finish()), InternalError);
}

}  // namespace
}  // namespace kw
