// Triton's errors and wrong outputs are tested on the real thing, in tests/python/test_judge.py.
#include "judge/diagnose/diagnosis.h"

#include <gmock/gmock.h>

#include "base/files.h"
#include "judge/diagnose/tool_output.h"

namespace kw {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string recorded(const std::string& name) { return read_file(KERNELWRIGHT_ROOT "/tests/judge/recorded/" + name); }

std::vector<std::string> findings(const std::string& name) {
  std::vector<std::string> found;
  for (const Diagnosis& diagnosis : diagnose_log(recorded(name)))
    found.push_back(base_name(diagnosis.kernel) + " " + diagnosis.kind);
  return found;
}

TEST(Diagnosis, CountersShowEachFaultAndNoOther) {
  EXPECT_EQ(parse_ncu(recorded("ncu.csv")).size(), 5U);
  EXPECT_THAT(findings("ncu.csv"),
              ElementsAre("strided uncoalesced_access", "conflicted bank_conflicts", "lonely low_occupancy"));
}

TEST(Diagnosis, PtxasShowsSpills) {
  EXPECT_THAT(findings("ptxas.txt"), ElementsAre("_Z8spillingPKfPf register_spill"));
  EXPECT_EQ(diagnose_log(recorded("ptxas.txt")).at(0).evidence, "172 bytes spilled, 32 registers a thread");
}

TEST(Diagnosis, TheSanitizerShowsTheAccess) {
  EXPECT_THAT(findings("sanitizer.txt"), ElementsAre("copy illegal_address"));
  const Diagnosis found = diagnose_log(recorded("sanitizer.txt")).at(0);
  EXPECT_THAT(found.cause, HasSubstr("writes"));
  EXPECT_THAT(found.evidence, AllOf(HasSubstr("faults.cu:6"), HasSubstr("1 bytes after")));
}

TEST(Diagnosis, NvccsFirstErrorIsFoundInTheCandidate) {
  const std::string log = recorded("nvcc.txt");
  const Diagnosis found = diagnose_log(log).at(0);
  EXPECT_EQ(found.kind, "cuda_compile_error");
  EXPECT_THAT(found.evidence, HasSubstr("\"scale\" is undefined"));
  EXPECT_EQ(line_quoted_after(found.evidence, log, "import torch\nsource = '''\n  x[0] *= scale;\n'''"), 3);
}

TEST(Diagnosis, OtherTextHasNone) {
  for (const char* text : {"", "\"", "\"ID\"\n\"", "all is well\n", "Compiling entry function '"})
    EXPECT_TRUE(diagnose_log(text).empty());
}

TEST(ToolOutput, AKernelIsOwnOnlyIfTheSourceDefinesIt) {
  const std::string source =
      "# sm90_gemm(fast)\ndef fused(x):\n  pass\ntemplate <int n>\n__global__ void __launch_bounds__(256)\n"
      "elementwise_kernel(float* x) { helper(x); }\n";
  EXPECT_EQ(line_defining("fused", source), 2);
  EXPECT_EQ(line_of_only_cuda_kernel(source), 5);
  EXPECT_EQ(line_of_only_cuda_kernel(source + source), std::nullopt);
  EXPECT_EQ(line_of_only_cuda_kernel("x = 1"), std::nullopt);
  EXPECT_EQ(line_defining("void (anonymous namespace)::elementwise_kernel<4>(float*)", source), 6);
  for (const char* name : {"void at::native::elementwise_kernel<4>(int)", "sm90_gemm", "helper", "used",
                           "Memcpy DtoD (Device -> Device)"}) {
    EXPECT_EQ(line_defining(name, source), std::nullopt) << name;
  }
}

// The names are those that Helion 1.0, TileLang 0.1.16 and CuTe DSL 4.9 gave to kernels.
TEST(ToolOutput, KernelsOfOtherLanguagesAreOwnToo) {
  const std::string source = "import tilelang\ndef sine(x):\n  def main(x): pass\ndef sine_kernel(x): pass\n";
  EXPECT_EQ(line_defining("_helion_sine", source), 2);
  EXPECT_EQ(line_defining("main_kernel", source), 3);
  EXPECT_EQ(line_defining("main_kernel_1", source), 3);
  EXPECT_EQ(line_defining("kernel_cutlass_sine_kernel_tensorptrf32generico10001_tensorptrf32generico10001_0", source),
            4);
  for (const char* name : {"kernel_cutlass_other_0", "main_kernel_of_cublas", "triton_poi_fused_sine_0"})
    EXPECT_EQ(line_defining(name, source), std::nullopt) << name;
}

}  // namespace
}  // namespace kw
