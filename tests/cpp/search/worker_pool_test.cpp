#include "search/tuning/worker_pool.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

namespace kw {
namespace {

TEST(WorkerPool, ATaskSharesNeitherAWorkerNorAKernelCacheWithAnother) {
  setenv("PYTHONPATH", KERNELWRIGHT_ROOT "/python:" KERNELWRIGHT_ROOT "/tests/judge/handlers", 1);
  const std::string folder = testing::TempDir() + "kernelwright-pool-" + std::to_string(getpid());
  {
    ForkServer server({.python = KERNELWRIGHT_PYTHON, .cache_dir = folder, .use_gpu = false});
    WorkerPool pool(server, {.module = "misbehaving", .fills_kernel_cache = true, .uses_gpu = false}, 1);
    const Task first{{"task.py", "a = 1"}};
    const Task second{{"task.py", "a = 2"}};
    const auto scratch = [&](const Task& task) { return WorkerPool::Loan(pool, task).worker().scratch(); };
    const std::string own = scratch(first);
    EXPECT_NE(scratch(second), own);
    EXPECT_EQ(scratch(first), own);

    const std::string cache = WorkerPool::Loan(pool, first).worker().call("kernel_cache", {}, 20);
    const auto write = [&](const Task& task) {
      WorkerPool::Loan(pool, task).worker().call("write", {{"path", cache + "/kernel"}}, 20);
    };
    pool.dismiss(first);
    EXPECT_NE(scratch(first), own);
    EXPECT_NO_THROW(write(first));
    if (server.machine().sandbox_gaps.empty()) EXPECT_THROW(write(second), WorkerFailure);
  }
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace kw
