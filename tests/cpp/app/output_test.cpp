#include "app/output.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

namespace kw {
namespace {

Variant variant(const std::string& chosen, std::optional<double> ms) {
  Variant made;
  made.compilation.decisions = {{.name = std::string(kWholeModule), .chosen = chosen}};
  made.reading.ms = ms;
  return made;
}

bool all_plans_failed(std::vector<Variant> variants) {
  return optimized_json({.variants = std::move(variants)}, false).at("all_plans_failed");
}

TEST(Output, PlansHaveAllFailedIfSomeOfOurOwnWereTriedAndNoneRan) {
  EXPECT_TRUE(all_plans_failed({variant("library", 1), variant("kernels", std::nullopt)}));
  EXPECT_FALSE(all_plans_failed({variant("library", 1), variant("kernels", 2), variant("kernels", std::nullopt)}));
  EXPECT_FALSE(all_plans_failed({variant("library", 1)}));
  EXPECT_FALSE(all_plans_failed({}));
}

}  // namespace
}  // namespace kw
