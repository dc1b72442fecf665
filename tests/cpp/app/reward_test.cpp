#include "app/session/reward.h"

#include <gmock/gmock.h>

#include "app/serve/kernelgym.h"
#include "app/session/outcome.h"

namespace kw {
namespace {

using Json = nlohmann::ordered_json;

Verdict timed(Status status, double speedup) {
  return {
      .status = status,
      .reference = Timing{.ms = speedup},
      .candidate = Timing{.ms = 1},
      .speedup = speedup,
      .coverage = 0.75,
      .kernels = {{.name = "own", .own = true, .launches = 2, .ms = 0.3}, {.name = "gemm", .launches = 1, .ms = 0.1}}};
}

Json reward(const Verdict& verdict, RewardWeights weights = {}) {
  return reward_json(outcome_of(verdict).report, weights);
}
Json gym(const Verdict& verdict) {
  return gym_result({.state = JobState::done, .result = outcome_of(verdict).report.dump()});
}

TEST(Reward, IsDrKernelsFormula) {
  EXPECT_EQ(reward(timed(Status::pass, 2))["score"], 0.5 + 1 + 0.375);
  EXPECT_EQ(reward(timed(Status::pass, 40))["score"], 0.5 + 1.5 + 0.375);
  EXPECT_EQ(reward(timed(Status::pass, 40), {1, 2, 0, 10})["score"], 21);
  EXPECT_EQ(reward({.status = Status::pass})["score"], 0.5);
  for (const Status status : {Status::wrong, Status::decoy, Status::timeout, Status::bad_task, Status::unsupported}) {
    EXPECT_EQ(reward(timed(status, 2))["score"], 0);
    EXPECT_EQ(reward(timed(status, 2))["valid"], status < Status::bad_task ? 1 : 0);
  }
}

TEST(KernelGym, ResultsCarryTimesAndCoverageOnlyWhereEarned) {
  Verdict verdict = timed(Status::pass, 2);
  const Json metadata = gym(verdict)["metadata"];
  EXPECT_EQ(gym(verdict)["speedup"], 2);
  EXPECT_EQ(metadata["num_custom_kernels"], 2);
  EXPECT_EQ(metadata["num_total_kernels"], 3);
  EXPECT_DOUBLE_EQ(metadata["custom_kernel_cuda_time_in_profiling_us"].get<double>(), 300);
  EXPECT_DOUBLE_EQ(metadata["total_kernel_run_time_in_profiling_us"].get<double>(), 400);
  verdict.peers["compile"] = {.ms = 1.25};
  EXPECT_EQ(gym(verdict)["speedup"], 1.25);
  EXPECT_EQ(gym(timed(Status::wrong, 2))["speedup"], 0);
  EXPECT_EQ(gym({.status = Status::pass})["kernel_runtime"], -1);
  EXPECT_EQ(gym({.status = Status::unsupported})["metadata"]["fault"], "machine");
}

}  // namespace
}  // namespace kw
