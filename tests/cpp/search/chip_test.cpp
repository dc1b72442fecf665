#include <gtest/gtest.h>

#include "search/capture.h"

namespace kw {
namespace {

TEST(ChipOf, GoesByNameThenCapabilityThenCaution) {
  EXPECT_EQ(chip_of({}).name, "h100");
  EXPECT_EQ(chip_of({"NVIDIA H100 80GB HBM3", 90}).name, "h100");
  EXPECT_EQ(chip_of({"NVIDIA H200", 90}).name, "h200");
  EXPECT_EQ(chip_of({"NVIDIA H800", 90}).name, "h100");
  EXPECT_EQ(chip_of({"NVIDIA A30", 80}).name, "a100");
  EXPECT_EQ(chip_of({"NVIDIA RTX A1000", 86}).name, "l40s");
}

}  // namespace
}  // namespace kw
