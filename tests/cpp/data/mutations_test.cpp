#include "data/faults/mutations.h"

#include <gmock/gmock.h>

#include <map>

#include "base/lines.h"
#include "data/faults/fault_kinds.h"
#include "syntax/python_tree.h"

namespace kw {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::Key;
using testing::Not;

/// By kind, the last line that each mutant does not share with the code.
std::map<std::string, std::string> changes_in(const std::string& code, Target language) {
  const std::vector<std::string> before = lines_of(code);
  std::map<std::string, std::string> changes;
  for (const Mutant& mutant : mutants_of(code, language)) {
    EXPECT_NO_THROW(fault_kind_named(mutant.kind));
    EXPECT_TRUE(PythonTree(mutant.code).root().all("ERROR").empty()) << mutant.code;
    std::string& change = changes[std::string(mutant.kind)];
    for (const std::string& line : lines_of(mutant.code)) {
      if (std::count(before.begin(), before.end(), line) == 0) change = line;
    }
    EXPECT_NE(mutant.code, code) << mutant.kind;
  }
  return changes;
}

const std::string kRowSums = R"(import triton
import triton.language as tl

@triton.jit
def sums(x, y, n, stride, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):  # n < 4096
        total += tl.load(x + row * stride + start + lanes, mask=start + lanes < n, other=0.0)
    tl.store(y + lanes, total * 0.5 - bias, mask=valid)

def forward(x, y, rows):
    grid = (triton.cdiv(rows + 1, 4),)
    sums[grid](x, y, 100, 100, BLOCK=64, num_warps=4)
)";

TEST(Mutations, AComparisonOfValuesIsNoBound) {
  const std::string sign = R"(import triton

@triton.jit
def negative(x_ptr, y_ptr):
    lanes = tl.arange(0, 64)
    x = tl.load(x_ptr + lanes)
    tl.store(y_ptr + lanes, x < 0.0)
)";
  const auto changes = changes_in(sign, Target::Triton);
  EXPECT_TRUE(changes.contains("low_precision"));
  EXPECT_FALSE(changes.contains("off_by_one"));
}

TEST(Mutations, EachKindEditsItsOwnPlaceInATritonKernel) {
  auto changes = changes_in(kRowSums, Target::Triton);
  for (const auto& [kind, text] : std::map<std::string, std::string>{{"tail_mask", "- bias)"},
                                                                     {"off_by_one", "lanes <= n,"},
                                                                     {"stride", "x + row + start"},
                                                                     {"short_loop", "(0, n - BLOCK, BLOCK)"},
                                                                     {"short_grid", "((rows + 1) // 4,)"},
                                                                     {"lost_accumulator", "total = tl.load"},
                                                                     {"wrong_sign", "0.5 + bias"},
                                                                     {"dropped_term", "total * 0.5,"},
                                                                     {"dropped_factor", "total - bias"},
                                                                     {"odd_block", "BLOCK=48"},
                                                                     {"runtime_block", "stride, BLOCK):"},
                                                                     {"python_global", "total * CONSTANT"},
                                                                     {"odd_warps", "num_warps=6"},
                                                                     {"spill", "num_warps=1"}}) {
    EXPECT_THAT(changes[kind], HasSubstr(text)) << kind;
  }
}

TEST(Mutations, AnNpuHasItsOwnLimits) {
  auto changes = changes_in(kRowSums, Target::Ascend);
  EXPECT_THAT(changes, Not(Contains(Key("odd_warps"))));
  EXPECT_THAT(changes["oversized_block"], HasSubstr("BLOCK=65536"));
}

TEST(Mutations, PallasAndCudaKernelsHaveFaultsToo) {
  auto pallas = changes_in(
      "from jax.experimental import pallas as pl\ndef double(x_ref, y_ref):\n    y_ref[...] = x_ref[...] * 2\n"
      "call = pl.pallas_call(double, grid=(4,), out_specs=pl.BlockSpec((8, 128), lambda i: (i, 0)))\n",
      Target::Pallas);
  EXPECT_THAT(pallas["short_grid"], HasSubstr("grid=(3,)"));
  EXPECT_THAT(pallas["wrong_block_index"], HasSubstr("lambda i: (0, 0)"));
  EXPECT_EQ(pallas["dropped_factor"], "    y_ref[...] = x_ref[...]");

  auto cuda = changes_in(
      "source = \"\"\"\n__global__ void k(float* y, int n) {\n  int i = blockIdx.x * blockDim.x + threadIdx.x;\n"
      "  if (i < n) y[i] = 1;\n}\n\"\"\"\n",
      Target::Cuda);
  EXPECT_EQ(cuda["wrong_block_index"], "  int i = threadIdx.x;");
  EXPECT_EQ(cuda["off_by_one"], "  if (i <= n) y[i] = 1;");
  EXPECT_THAT(cuda, Contains(Key("missing_semicolon")));
}

}  // namespace
}  // namespace kw
