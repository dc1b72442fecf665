#include "search/repair/launch_edit.h"

#include <gmock/gmock.h>

namespace kw {
namespace {

using testing::ElementsAre;

TEST(LaunchEdit, FindsWhereAValueIsBound) {
  const SettingChange change{"k", "BLOCK", 100, 128};
  EXPECT_THAT(edits_for("k[g](x, BLOCK=100)  # 100", change), ElementsAre("k[g](x, BLOCK=128)  # 100"));
  EXPECT_THAT(edits_for("Config({'BLOCK': 100})", change), ElementsAre("Config({'BLOCK': 128})"));
  EXPECT_THAT(edits_for("def k(BLOCK: tl.constexpr = 100): pass", change),
              ElementsAre("def k(BLOCK: tl.constexpr = 128): pass"));
  EXPECT_THAT(edits_for("m, BLOCK = 100, 100", change), ElementsAre("m, BLOCK = 100, 128", "m, BLOCK = 128, 128"));
  EXPECT_THAT(edits_for("self.b = 100\nk[g](BLOCK=self.b, n=100)", change),
              ElementsAre("self.b = 128\nk[g](BLOCK=self.b, n=100)", "self.b = 128\nk[g](BLOCK=self.b, n=128)"));
}

TEST(LaunchEdit, RoundsUpAComputedValue) {
  EXPECT_THAT(edits_for("k[(m,)](f(x, y), BLOCK=x.size(1), a=2)", {"k", "BLOCK", 100, 128}),
              ElementsAre("k[(m,)](f(x, y), BLOCK=triton.next_power_of_2(x.size(1)), a=2)"));
}

TEST(LaunchEdit, AddsALaunchOption) {
  const SettingChange change{"k", "num_stages", 3, 2};
  EXPECT_THAT(edits_for("k[g[0]](x, 3); j[g](x)", change), ElementsAre("k[g[0]](x, 3, num_stages=2); j[g](x)"));
  EXPECT_THAT(edits_for("k[g](x,  # in\n)", change), ElementsAre("k[g](x, num_stages=2  # in\n)"));
  EXPECT_THAT(edits_for("k[g](", change), ElementsAre());
}

}  // namespace
}  // namespace kw
