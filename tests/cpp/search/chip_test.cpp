#include <gmock/gmock.h>

#include "base/error.h"
#include "hardware/device.h"
#include "judge/process/releases.h"
#include "search/capture.h"

namespace kw {
namespace {

using testing::HasSubstr;
using testing::Optional;

constexpr int64_t kKiB = 1024;

TEST(ChipOf, IsTheTablesForAGpuOfTheTable) {
  EXPECT_EQ(&chip_of(Machine{}), &chip_named("h100"));
  EXPECT_EQ(&chip_of(Gpu{"NVIDIA H100 80GB HBM3", 90, 132, 227 * kKiB}), &chip_named("h100"));
  EXPECT_EQ(&chip_of(Gpu{"NVIDIA H200", 90, 132, 227 * kKiB}), &chip_named("h200"));
  EXPECT_EQ(&chip_of(Gpu{"Tesla T4", 75, 40, 64 * kKiB}), &chip_named("t4"));
}

TEST(ChipOf, HasTheLimitsOfAnyOtherGpu) {
  const Chip& b300 = chip_of(Gpu{"NVIDIA B300", 103, 148, 227 * kKiB, 126 << 20, 7e12});
  EXPECT_EQ(b300.name, "b300");
  EXPECT_EQ(b300.capability, 103);
  EXPECT_EQ(b300.shared_bytes_per_block, 227 * kKiB);
  EXPECT_EQ(b300.memory_bytes_per_s, 7e12);
  EXPECT_EQ(b300.half_flops, chip_named("b200").half_flops);

  const Gpu slice{"NVIDIA H100 80GB HBM3 MIG 3g.40gb", 90, 66, 227 * kKiB};
  EXPECT_EQ(chip_of(slice).cores, 66);
  EXPECT_EQ(chip_of(slice).half_flops, chip_named("h100").half_flops / 2);
  EXPECT_GT(chip_of(slice).memory_bytes_per_s, 0);
  EXPECT_EQ(&chip_of(slice), &chip_of(slice));
}

TEST(ChipOf, KnowsAnNpuByItsNameOrItsSeries) {
  EXPECT_EQ(chip_of_npu("Ascend910B2C").name, "910b2c");
  EXPECT_EQ(chip_of_npu("Ascend910B4-1").name, "910b4");
  EXPECT_EQ(chip_of_npu("Ascend950PR_957b").cores, 56);
  EXPECT_EQ(chip_of_npu("Ascend910_958b").cores, 64);
  EXPECT_EQ(chip_of_npu("Ascend950DT_95A1").cores, 72);
  EXPECT_THROW(chip_of_npu("Ascend310B4"), UserError);
}

TEST(Releases, OnlyOlderOnesAreRefused) {
  EXPECT_THROW(check_releases({.torch = "2.9.1+cu128", .triton = "3.6.0"}), UserError);
  EXPECT_THROW(check_releases({.torch = "2.11.0", .triton = "3.5.1"}), UserError);
  EXPECT_NO_THROW(check_releases({.torch = "3.0.0a0+git1", .triton = "3.10.0"}));
}

TEST(Releases, TheDriverIsHeldAgainstPyTorchsBuild) {
  EXPECT_THAT(advice_on_driver({.driver = "570.86.15", .cuda = "13.0"}), Optional(HasSubstr("build for CUDA 12")));
  EXPECT_THAT(advice_on_driver({.driver = "470.256.02", .cuda = "12.6"}), Optional(HasSubstr("driver 525")));
  EXPECT_EQ(advice_on_driver({.driver = "535.104.05", .cuda = "12.8"}), std::nullopt);
  EXPECT_EQ(advice_on_driver({.driver = "580.65.06", .cuda = "13.2"}), std::nullopt);
}

}  // namespace
}  // namespace kw
