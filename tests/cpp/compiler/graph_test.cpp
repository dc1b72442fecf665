#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <array>
#include <cmath>

#include "base/error.h"
#include "compiler/ir/arithmetic.h"
#include "compiler/lower/lower.h"
#include "random_graph.h"

namespace kw {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Builder, ComposedViewsReadWhatTheChainRead) {
  EXPECT_TRUE(rc::check([](uint32_t seed) {
    RandomGraph random(seed);
    Graph chain{{random.input(random.shape()).node()}};
    for (int64_t steps = random.between(1, 5); steps > 0; --steps) {
      chain.nodes.push_back(random.view_of(chain.size() - 1, chain.nodes.back().shape));
    }
    chain.outputs = {chain.size() - 1};
    const Graph composed = rebuild(chain, [](Builder& builder, const Node& node, NodeId) { return builder.add(node); });
    RC_ASSERT(agree(chain, composed, random.inputs));
  }));
}

TEST(Builder, ReshapesKeepTheOrderAndUndoEachOther) {
  EXPECT_TRUE(rc::check([](uint32_t seed) {
    RandomGraph random(seed);
    const Value x = random.input(random.shape());
    Shape shape;
    for (int64_t left = fixed(element_count(x.shape())); left > 1; left /= fixed(shape.back())) {
      int64_t extent = random.between(1, left);
      while (left % extent != 0) --extent;
      shape.push_back(extent);
    }
    const Value reshaped = x.reshaped(shape);
    const Value restored = reshaped.reshaped(x.shape());
    const Graph graph = std::move(random.builder).finish({reshaped.id(), restored.id()});
    RC_ASSERT(evaluate(graph, random.inputs) == std::vector(2, random.inputs[0]));
  }));
}

TEST(Builder, MergesEqualNodesButKeepsEveryRandomCall) {
  Builder builder;
  const Value x(builder, builder.add({Input{0}, {}, {4}, DType::Float16}));
  EXPECT_EQ((x.widened() * 2).id(), (x.widened() * 2).id());
  EXPECT_EQ(x.widened().to(DType::Float16).id(), x.id());
  const Node draw{Library{"aten.rand.default", "torch.rand(4)", false, true}, {}, {4}};
  EXPECT_NE(builder.add(draw), builder.add(draw));
  EXPECT_EQ(std::move(builder).finish({x.id()}).size(), 3);
}

TEST(Verify, NamesTheNodeAndTheRule) {
  const auto checking = [](const Node& node) {
    return [=] { verify({{{Input{0}, {}, {2, 3}, DType::Float16}, node}, {0}}); };
  };
  const auto breaks = [](const char* rule) {
    return ThrowsMessage<InternalError>(AllOf(HasSubstr("%1"), HasSubstr(rule)));
  };
  EXPECT_THAT(checking({Map{Op::Neg}, {1}, {2, 3}, DType::Float16}), breaks("before their users"));
  EXPECT_THAT(checking({Map{Op::Neg}, {0}, {3}, DType::Float16}), breaks("have its shape"));
  EXPECT_THAT(checking({Map{Op::Not}, {0}, {2, 3}, DType::Float16}), breaks("suits its dtype"));
  EXPECT_THAT(checking({Reduce{Reducer::Sum, {1}}, {0}, {2, 1}, DType::Float16}), breaks("not a half type"));
  EXPECT_THAT(checking({View{{axes_of(Shape{2, 3})}}, {0}, {2, 2}, DType::Float16}), breaks("extent"));
  EXPECT_THAT(checking({Part{0}, {0}, {2, 3}, DType::Float16}), breaks("pairs and tuples"));
}

TEST(Evaluate, RefusesAReadOutsideTheOperand) {
  RandomGraph random(1);
  const Value shifted = random.input({3}).viewed({3}, {{Index::variable(0, 3) + 1}});
  EXPECT_THROW(evaluate(std::move(random.builder).finish({shifted.id()}), random.inputs), InternalError);
}

TEST(Arithmetic, HalfTypesRoundToEvenAndOverflow) {
  EXPECT_EQ(convert(2049.0, DType::Float16), Scalar(2048.0));
  EXPECT_EQ(convert(2051.0, DType::Float16), Scalar(2052.0));
  EXPECT_EQ(convert(0x1.8p-25, DType::Float16), Scalar(0x1p-24));
  EXPECT_TRUE(std::isinf(as_double(convert(65520.0, DType::Float16))));
  EXPECT_EQ(convert(257.0, DType::BFloat16), Scalar(256.0));
}

TEST(Arithmetic, EveryHalfBitPatternSurvivesABitcast) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    for (int64_t bits = -32768; bits < 32768; ++bits) {
      const Scalar number = apply(Op::Bitcast, std::array{Scalar(bits)}, DType::Int16, dtype);
      if (std::isnan(as_double(number))) continue;
      ASSERT_EQ(apply(Op::Bitcast, std::array{number}, dtype, DType::Int16), Scalar(bits));
    }
  }
}

TEST(Lower, AnOperatorKeptInTheLibraryIsCalledAsItWasCaptured) {
  const SourceValue x{TensorId{0}};
  const SourceGraph source{.inputs = {{{"x", {2}}, "x"}},
                           .operators = {{.target = "aten.add.Tensor",
                                          .arguments = {{"self", x}, {"other", x}, {"alpha", {2.0}, true}},
                                          .results = {{{2}, DType::Float32}}}},
                           .outputs = {{1}}};
  EXPECT_THAT(to_string(lower(source)), Not(HasSubstr("library")));
  EXPECT_THAT(to_string(lower(source, {0})), HasSubstr("library torch.ops.aten.add.Tensor({0}, {0}, alpha=2.0) (%0)"));
}

}  // namespace
}  // namespace kw
