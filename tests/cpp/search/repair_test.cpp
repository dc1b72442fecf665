#include "search/repair/repair.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "../judge/server.h"

namespace kw {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* task_text = R"(
import torch
side = 64
class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b
def get_inputs():
    return [torch.rand(side, side), torch.rand(side, side)]
)";

constexpr const char* matmul = R"(
import torch, triton, triton.language as tl
@triton.jit
def matmul(a, b, out, N: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, N, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        total += tl.dot(tl.load(a + i * N + k[None, :]), tl.load(b + k[:, None] * N + j))
    tl.store(out + i * N + j, total)
class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        out = torch.empty_like(a)
        matmul[lambda meta: (len(a) // meta["BLOCK"],) * 2](a, b, out, len(a), {})
        return out
)";

Repair repaired(const char* settings, const char* side) {
  Judge judge(test_server());
  const Task task{.source = {"task.py", task_text}, .overrides = {{"side", side}}, .precision = TaskPrecision::tf32};
  return repair(judge, task, {"candidate.py", fmt::format(fmt::runtime(matmul), settings)}, {});
}

TEST(Repair, OneEditUncoversTheNextFault) {
  const Repair result = repaired("BLOCK=60, BLOCK_K=4, num_warps=5", "64");
  EXPECT_EQ(result.verdict.status, Status::pass) << result.verdict.message;
  EXPECT_THAT(result.text, HasSubstr("BLOCK=64, BLOCK_K=16, num_warps=4"));
}

TEST(Repair, StagesGiveWayToSharedMemory) {
  const Repair result = repaired("BLOCK=128, BLOCK_K=64, num_warps=8, num_stages=5", "256");
  EXPECT_EQ(result.verdict.status, Status::pass) << result.verdict.message;
  EXPECT_THAT(result.changes, testing::Contains("matmul: num_stages from 5 to 4"));
}

TEST(Repair, OtherFaultsAreLeftAlone) {
  const Repair result = repaired("BLOCK=missing", "64");
  EXPECT_EQ(result.verdict.status, Status::runtime_error);
  EXPECT_THAT(result.changes, ElementsAre());
}

}  // namespace
}  // namespace kw
