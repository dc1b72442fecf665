#include "data/synth/sketch.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace kw {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

bool suits_an_input(const auto& step) {
  return std::any_of(usual_axes().begin(), usual_axes().end(), [&](const Axes& axes) {
    Dice dice(1, 1);
    return Sketch(axes, OperandRange::any).add(step, dice);
  });
}

TEST(Sketch, EveryPhraseAndPatternSuitsSomeInput) {
  for (const Phrase& phrase : vocabulary()) EXPECT_TRUE(suits_an_input(phrase)) << phrase.code;
  for (const Pattern& pattern : patterns()) EXPECT_TRUE(suits_an_input(pattern)) << pattern.name;
}

TEST(Sketch, AnAxisOfUnknownExtentSizesNoTensor) {
  Dice dice(1, 1);
  Sketch sketch({"batch_size", "channels", "height", "width"}, OperandRange::any);
  ASSERT_TRUE(sketch.add(Phrase{"nn.Conv2d({c}, {out_channels}, 2, 2)"}, dice));
  sketch.learn_shape({2, 12, 5, 7});
  EXPECT_THAT(sketch.axes, ElementsAre("batch_size", "out_channels", "", ""));
  EXPECT_FALSE(Sketch(sketch).add(Phrase{"torch.add(x, {y})"}, dice));
  ASSERT_TRUE(sketch.add(Phrase{"nn.PReLU({c})"}, dice));
  EXPECT_THAT(sketch.task(sketch.small_sizes(), 1).source.text, HasSubstr("self.prelu = nn.PReLU(out_channels)"));
}

}  // namespace
}  // namespace kw
