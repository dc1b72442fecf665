#include "compiler/rewrite/rewrite.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <limits>

#include "compiler/rewrite/passes.h"
#include "compiler/rewrite/summed_contraction.h"
#include "random_graph.h"

namespace kw {
namespace {

constexpr int kGraphsPerSeed = 8;

uint32_t any_seed() { return *rc::gen::resize(rc::kNominalSize, rc::gen::noShrink(rc::gen::arbitrary<uint32_t>())); }

/// Checks a pass on random graphs, and that it changed enough of them for the check to mean something.
void check_pass(const std::function<Graph(const Graph&)>& pass) {
  int changed = 0;
  EXPECT_TRUE(rc::check([&] {
    const uint32_t seed = any_seed();
    for (uint32_t round = 0; round < kGraphsPerSeed; ++round) {
      RandomGraph random(seed + round);
      std::vector<Value> chain{random.between(0, 2) == 0 ? random.contraction() : random.input(random.shape())};
      for (int64_t steps = random.between(2, 6); steps > 0; --steps) chain.push_back(random.step(chain.back()));
      std::vector<NodeId> outputs{chain.back().id()};
      if (random.between(0, 4) == 0) outputs.push_back(chain[random.between(0, 2)].id());
      const Graph before = std::move(random.builder).finish(outputs);
      const Graph after = pass(before);
      if (to_string(before) == to_string(after)) continue;
      ++changed;
      if (!agree(before, after, random.inputs)) RC_FAIL(to_string(before) + to_string(after));
    }
  }));
  EXPECT_GE(changed, 10);
}

TEST(Rewrite, DroppingUnitReductionsKeepsTheMeaning) { check_pass(drop_unit_reductions); }
TEST(Rewrite, FoldingConstantsKeepsTheMeaning) { check_pass(fold_constants); }
TEST(Rewrite, HoistingSumsKeepsTheMeaning) {
  for (const bool is_wide : {false, true}) check_pass([=](const Graph& graph) { return hoist_sums(graph, is_wide); });
}
TEST(Rewrite, HoistingExtremesKeepsTheMeaning) { check_pass(hoist_extremes); }
TEST(Rewrite, MergingReductionsKeepsTheMeaning) { check_pass(merge_reductions); }
TEST(Rewrite, AllPassesTogetherKeepTheMeaning) {
  check_pass([](const Graph& graph) { return rewrite(graph, true); });
}

TEST(Rewrite, ANormAndThePoolAfterItShareOnePass) {
  EXPECT_TRUE(rc::check([] {
    RandomGraph random(any_seed());
    const Value x = random.input({random.between(1, 3), 4, 4 * random.between(1, 2), 4});
    const bool in_groups = random.between(0, 1) == 0;
    const Value pair = in_groups
                           ? reduce_tiles(Reducer::Moments, x, {x.id(), {x.extent(0), 2, 1, 1}, {1, 2, x.extent(2), 4}})
                           : x.reduced(Reducer::Moments, {0, 2, 3});
    const Coordinates at = axes_of(x.shape());
    const Access each = in_groups ? Access{{at[0], at[1] / 2, 0, 0, 0, 0, 0}} : Access{{0, at[1], 0, 0}};
    const Value normal = (x - pair.part(0).viewed(x.shape(), each)) / pair.part(1).viewed(x.shape(), each);
    const Value pooled =
        reduce_tiles(Reducer::Sum, normal, {x.id(), {x.extent(0), 4, x.extent(2) / 4, 1}, {1, 1, 4, 4}});
    const Graph before = std::move(random.builder).finish({pooled.id()});
    const Graph after = rewrite(before);
    RC_ASSERT(agree(before, after, random.inputs));
    RC_ASSERT(users_of(after)[0].size() == 1U);
  }));
}

TEST(Rewrite, AnyTilesOfAContractionWithoutHolesCanBeSummedInside) {
  EXPECT_TRUE(rc::check([] {
    const uint32_t seed = any_seed();
    for (uint32_t round = 0; round < 4; ++round) {
      RandomGraph random(seed + round);
      const Value product = random.contraction();
      if (!product.node().is<Contract>()) continue;
      const std::vector<Bound>& taps = product.node().as<Contract>()->rhs.bounds;
      const bool has_holes = std::any_of(taps.begin(), taps.end(), [](const Bound& it) { return it.limit == 1; });
      const ReducedTiles tiling = random.tiling_of(product);
      const Value outside = reduce_tiles(Reducer::Sum, product, tiling);
      const auto inside = sum_inside(product, tiling, false, std::numeric_limits<double>::infinity());
      RC_ASSERT(inside.has_value() != has_holes);
      if (has_holes) continue;
      const Graph before = Builder(random.builder).finish({outside.id()});
      const Graph after = std::move(random.builder).finish({inside.value_or(product).id()});
      if (!agree(before, after, random.inputs)) RC_FAIL(to_string(before) + to_string(after));
    }
  }));
}

TEST(Rewrite, ConstantsJoinAndVanish) {
  RandomGraph random(1);
  const Value x = random.input({3});
  const Graph graph = rewrite(std::move(random.builder).finish({(-(x * 4) * -0.25 + 0).id()}));
  EXPECT_EQ(to_string(graph), "%0: float64[3] = input 0\nreturn %0\n");
}

TEST(Rewrite, AMaximumStaysBehindAFunctionThatMakesNaN) {
  RandomGraph random(1);
  const Value top = map(Op::Log, random.input({8})).reduced(Reducer::Max, {0});
  const Graph graph = std::move(random.builder).finish({top.id()});
  EXPECT_EQ(to_string(rewrite(graph)), to_string(graph));
}

TEST(Rewrite, AGlobalMeanReadsAPaddedConvolutionsInputOnce) {
  Builder builder;
  const Value x(builder, builder.add({Input{0}, {}, {64, 32, 4096}}));
  const Value weight(builder, builder.add({Input{1}, {}, {64, 32, 3}}));
  const Coordinates i = axes_of(Shape{64, 64, 4096, 3, 32});
  const Index at = i[2] + i[3] - 1;
  const Contract how{{3, 32}, {{i[0], i[4], at}, {{at, 4096}}}, {{i[1], i[4], i[3]}}};
  const Value mean = x.sibling(builder.contract(x.id(), weight.id(), {64, 64, 4096}, how)).mean({2});
  const Graph graph = rewrite(std::move(builder).finish({mean.id()}), true);
  int64_t read = 0;
  for (const Node& node : graph.nodes)
    read += node.is<Reduce>() ? fixed(element_count(graph[node.operands[0]].shape)) : 0;
  EXPECT_LE(read, 64 * 32 * 4096);
  EXPECT_EQ(graph[graph.outputs[0]].shape, (Shape{64, 64, 1}));
  for (const Node& node : graph.nodes) EXPECT_TRUE(!node.is<Contract>() || node.shape[2] == 1);
}

}  // namespace
}  // namespace kw
