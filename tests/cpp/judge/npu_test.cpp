#include <gmock/gmock.h>

#include "judge/backends/ascend/npu_buffers.h"
#include "judge/diagnose/diagnosis.h"
#include "judge/diagnose/msprof.h"

namespace kw {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string> kinds_of(const std::vector<Diagnosis>& found) {
  std::vector<std::string> kinds;
  for (const Diagnosis& diagnosis : found) kinds.push_back(diagnosis.kind);
  return kinds;
}

std::vector<Diagnosis> diagnosed(const std::string& table, const Chip* chip = nullptr) {
  return diagnose_msprof(parse_msprof(table).value_or(std::vector<NpuTask>{}), chip);
}

/// out = exp(x) + y in a loop, which the makers' compiler plans as six tiles.
TracedLaunch looped_sum(const std::string& tile) {
  return {.kernel = {.name = "add", .settings = {{"BLOCK", traced_type(tile).shape.at(0)}}},
          .values = {traced_type("tensor<8x!tt.ptr<f32>>"), traced_type(tile), traced_type(tile), traced_type(tile),
                     traced_type(tile)},
          .operations = {{"scf.for"},
                         {"tt.load", {0}, {1}},
                         {"math.exp", {1}, {2}},
                         {"tt.load", {0}, {3}},
                         {"arith.addf", {2, 3}, {4}},
                         {"tt.store", {0, 4}},
                         {"end"}}};
}

TEST(NpuLimits, MultibufferingDoublesWhatMovesInALoop) {
  const Chip& chip = chip_named("910b1");
  const NpuLimits limits = chip.npu.value_or(NpuLimits{});
  EXPECT_EQ(buffer_use(looped_sum("tensor<8192xf32>"), limits, {}, false).unified, 6 * 8192 * 4);
  TracedLaunch launch = looped_sum("tensor<16384xf32>");
  ASSERT_THAT(kinds_of(npu_overflows(launch, chip)), ElementsAre("ub_overflow"));
  EXPECT_THAT(npu_overflows(launch, chip)[0].fix, HasSubstr("BLOCK=8192 in place of 16384"));
  launch.multibuffer = false;
  EXPECT_THAT(npu_overflows(launch, chip), ElementsAre());
}

TEST(NpuLimits, ShortRowsArePadded) {
  const Chip& chip = chip_named("910b3");
  EXPECT_THAT(kinds_of(npu_overflows(looped_sum("tensor<2048x3xf32>"), chip)), ElementsAre("ub_overflow"));
  EXPECT_THAT(kinds_of(npu_advice(looped_sum("tensor<64x3xf32>"), chip)), ElementsAre("unaligned_axis"));
}

TEST(NpuLimits, ADotsTilesAreInTheCubesBuffers) {
  const auto matmul = [](const std::string& side) {
    return TracedLaunch{
        .values = {traced_type("!tt.ptr<f16>"), traced_type("tensor<" + side + "x256xf16>"),
                   traced_type("tensor<256x" + side + "xf16>"), traced_type("tensor<" + side + "x" + side + "xf32>")},
        .operations = {{"tt.load", {0}, {1}}, {"tt.load", {0}, {2}}, {"tt.dot", {1, 2}, {3}}, {"tt.store", {0, 3}}},
        .programs = 40};
  };
  const Chip& chip = chip_named("910b3");
  EXPECT_THAT(npu_overflows(matmul("128"), chip), ElementsAre());
  EXPECT_THAT(kinds_of(npu_overflows(matmul("256"), chip)), ElementsAre("l0c_overflow"));
  EXPECT_EQ(npu_advice(matmul("128"), chip).at(0).evidence, "40 programs on 20 cores");
}

TEST(NpuLimits, GridsAndTypes) {
  const Chip& chip = chip_named("Ascend910B1");
  EXPECT_THAT(npu_refusals({.pointers = {"*u8", "*i64"}, .programs = 65535}, chip), ElementsAre());
  EXPECT_THAT(kinds_of(npu_refusals({.programs = 65536}, chip)), ElementsAre("grid_too_large"));
  EXPECT_THAT(kinds_of(npu_refusals({.programs = 0}, chip)), ElementsAre("empty_grid"));
  EXPECT_THAT(kinds_of(npu_refusals({.pointers = {"*u32"}}, chip)), ElementsAre("unsupported_type"));
  const TracedLaunch atomic{.values = {traced_type("tensor<8xi64>")}, .operations = {{"tt.atomic_rmw", {}, {0}}}};
  EXPECT_EQ(npu_refusals(atomic, chip).at(0).evidence, "int64 atomics");
}

constexpr const char* kDetails =
    "Name,Accelerator Core,Start Time(us),Duration(us),Block Dim,Input Shapes,aicore_time(us),aic_mac_ratio,"
    "aic_mte2_ratio,aiv_vec_ratio,aiv_scalar_ratio,cube_utilization(%),\n"
    "add,AI_VECTOR_CORE,\"1.5\t\",30,480,\"\"\"512,2;512,2\"\"\",0,NA,N/A,0.1,0.7,0,\n"
    "matmul,AI_CORE,\"2.5\t\",100,12,\"\"\"8,8;8,8\"\"\",100,0.9,0.5,0,0,50,\n"
    "matmul,AI_CORE,\"3.5\t\",300,12,\"\"\"8,8;8,8\"\"\",300,0.5,0.9,0,0,50,\n"
    "sort,AI_CPU,\"4.5\t\",20,1,N/A,N/A,N/A,N/A,N/A,N/A,N/A,\n";

TEST(Msprof, NamesEachKernelsPipeAndIdleCoresSlowestFirst) {
  const std::vector<Diagnosis> found = diagnosed(kDetails);
  ASSERT_THAT(kinds_of(found), ElementsAre("mte2_bound", "idle_cores", "scalar_bound", "grid_past_cores", "on_ai_cpu"));
  EXPECT_EQ(found[0].evidence, "2 × 200 us on 8,8;8,8; aic_mte2_ratio 0.80, aic_mac_ratio 0.60");
  EXPECT_EQ(found[1].cause, "12 of the 24 cube cores are idle.");
  EXPECT_EQ(diagnosed(kDetails, &chip_named("910b4")).at(1).cause, "8 of the 20 cube cores are idle.");
}

TEST(Msprof, ReadsATableAsSpreadsheetsSaveIt) {
  std::string saved = "\xEF\xBB\xBF";
  for (const char c : std::string(kDetails)) saved += c == '\n' ? "\r\n" : std::string(1, c);
  EXPECT_EQ(kinds_of(diagnosed(saved + "\r\n")), kinds_of(diagnosed(kDetails)));
  EXPECT_THAT(kinds_of(diagnosed("sep=;\rOP NAME;Task Duration (us);aiv_mte3_ratio\rk;9,5;0,9\r;9,5;0,9")),
              ElementsAre("mte3_bound"));
}

TEST(Msprof, SaysWhenOtherMetricsWereAskedFor) {
  EXPECT_THAT(kinds_of(diagnosed(
                  "Op Name,Task Type,Task Duration(us),Block Dim,aiv_vec_fp32_ratio\nk,AI_VECTOR_CORE,9,40,0.3")),
              ElementsAre("no_pipe_counters"));
  EXPECT_FALSE(parse_msprof("\"ID\",\"Kernel Name\",\"Metric Name\"\n"));
  EXPECT_FALSE(parse_msprof(""));
}

TEST(Msprof, ReadsOneKernelCoreByCore) {
  const std::vector<Diagnosis> found = diagnosed(
      "block_id,sub_block_id,aic_time(us),aic_cube_ratio,aiv_time(us),aiv_vec_ratio,\n"
      "0,cube0,40,0.9,NA,NA,\n0,vector0,NA,NA,30,0.2,\n0,vector1,NA,NA,30,0.2,\n1,cube0,10,0.4,NA,NA,\n");
  ASSERT_THAT(kinds_of(found), ElementsAre("cube_bound", "idle_cores", "uneven_cores"));
  EXPECT_THAT(found[0].evidence, HasSubstr("aic_mac_ratio 0.80, aiv_vec_ratio 0.20"));
  EXPECT_EQ(found[1].evidence, "Block Dim 2 on 20 cube cores");
}

TEST(AscendLog, ErrorsOfTheCompilerAndTheRuntime) {
  const std::vector<Diagnosis> overflow =
      diagnose_log("loc(\"k.mlir\":3:3): error: ub overflow, requires 5243392 bits while 1572864 bits available!");
  ASSERT_THAT(kinds_of(overflow), ElementsAre("ub_overflow"));
  EXPECT_THAT(overflow[0].fix, HasSubstr("1/4 as many"));
  EXPECT_THAT(kinds_of(diagnose_log("error: cbuf overflow, requires 9 bits while 8 bits")), ElementsAre("l1_overflow"));
  EXPECT_THAT(kinds_of(diagnose_log("coreDim=70000 can't be greater than UINT16_MAX")), ElementsAre("grid_too_large"));
  EXPECT_THAT(kinds_of(diagnose_log("RuntimeError: grid should be less than 65536!")), ElementsAre("grid_too_large"));
  EXPECT_THAT(kinds_of(diagnose_log("NPU function error, error code is 507035")), ElementsAre("illegal_address"));
  EXPECT_THAT(diagnose_log("the loss is 0.507035 after 15070359 steps"), ElementsAre());
}

}  // namespace
}  // namespace kw
