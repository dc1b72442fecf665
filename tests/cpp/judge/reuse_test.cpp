#include <fmt/core.h>
#include <gmock/gmock.h>

#include "judge/judge.h"
#include "server.h"

namespace kw {
namespace {

Task scaling_by(int factor) {
  return {{"task.py", fmt::format(R"(import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x * {}
def get_inputs():
    return [torch.randn({}, 5)]
)",
                                  factor, factor)}};
}

Source doing(const std::string& statement) {
  return {"candidate.py", fmt::format(R"(import os, torch
class ModelNew(torch.nn.Module):
    def forward(self, x):
        {}
)",
                                      statement)};
}

std::string worker_in(Judge& judge, const Task& task) {
  return judge.judge(task, doing("raise ValueError(os.getpid())")).message;
}

TEST(Judge, NoWorkerRunsASecondCandidate) {
  Judge judge(test_server());
  const std::string first = worker_in(judge, scaling_by(2));
  EXPECT_THAT(first, testing::HasSubstr("ValueError"));
  EXPECT_NE(worker_in(judge, scaling_by(2)), first);
}

TEST(Judge, ReusedWorkersKeepNothingOfTheLastJudging) {
  test_server();  // for its environment
  ForkServer server({.python = KERNELWRIGHT_PYTHON, .use_gpu = false, .reuses_workers = true});
  Judge judge(server);
  const auto verdict = [&](int factor, const std::string& statement) {
    return judge.judge(scaling_by(factor), doing(statement), {.allow_library = true});
  };
  const std::string first = worker_in(judge, scaling_by(2));
  EXPECT_EQ(verdict(2, "print('earlier'); return x + x").status, Status::pass);
  EXPECT_EQ(verdict(3, "return x + x").status, Status::wrong);
  EXPECT_EQ(verdict(3, "return x * 3").status, Status::pass);
  EXPECT_THAT(verdict(3, "return x[9]").log, testing::Not(testing::HasSubstr("earlier")));
  EXPECT_EQ(worker_in(judge, scaling_by(4)), first);

  EXPECT_EQ(verdict(3, "os._exit(1)").status, Status::crash);
  EXPECT_EQ(verdict(3, "return x * 3").status, Status::pass);
  EXPECT_NE(worker_in(judge, scaling_by(4)), first);
}

}  // namespace
}  // namespace kw
