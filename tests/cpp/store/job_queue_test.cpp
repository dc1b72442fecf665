#include "store/job_queue.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <future>

#include "base/error.h"

namespace kw {
namespace {

using Admission = JobQueue::Admission;

class JobQueueTest : public testing::Test {
 protected:
  void TearDown() override {
    queue.reset();
    for (const char* suffix : {"", "-wal", "-shm", ".lock"}) unlink((path + suffix).c_str());
  }

  const std::string path = testing::TempDir() + "queue" + std::to_string(getpid()) + ".sqlite";
  std::optional<JobQueue> queue{std::in_place, path, 4};
};

TEST_F(JobQueueTest, GoesByPriorityThenAgeUpToItsCapacity) {
  for (const auto& [id, priority] : {std::pair("low", 0), {"first", 1}, {"second", 1}, {"high", 2}}) {
    EXPECT_EQ(queue->submit(id, priority, "request", false), Admission::accepted);
  }
  EXPECT_EQ(queue->submit("more", 2, "", false), Admission::full);
  EXPECT_EQ(queue->submit("low", 2, "", false), Admission::known);
  for (const char* id : {"high", "first", "second", "low"}) EXPECT_EQ(queue->take().value().id, id);
  EXPECT_EQ(queue->pending(), 0);
  EXPECT_EQ(queue->processing(), 4);
}

TEST_F(JobQueueTest, ARestartKeepsResultsAndRunsInterruptedJobsAgain) {
  for (const char* id : {"finished", "interrupted", "cancelled"}) queue->submit(id, 1, id, false);
  queue->finish(queue->take().value(), "result");
  queue->take();
  queue->cancel("cancelled");
  EXPECT_THROW(JobQueue(path, 4), UserError);

  queue.emplace(path, 4);
  EXPECT_EQ(queue->pending(), 1);
  EXPECT_EQ(queue->take().value().request, "interrupted");
  queue->forget_older_than(1);
  EXPECT_EQ(queue->find("finished").value().result, "result");
  EXPECT_EQ(queue->find("cancelled").value().state, JobState::cancelled);
  queue->forget_older_than(0);
  EXPECT_FALSE(queue->find("finished"));
  EXPECT_TRUE(queue->find("interrupted"));
}

TEST_F(JobQueueTest, AReplacedJobsResultIsDropped) {
  queue->submit("id", 1, "old", false);
  const Job old = queue->take().value();
  queue->submit("id", 1, "newer", true);
  queue->submit("id", 1, "newest", true);
  queue->finish(old, "stale");
  EXPECT_EQ(queue->pending(), 1);
  EXPECT_EQ(queue->find("id").value().state, JobState::pending);
  EXPECT_EQ(queue->take().value().request, "newest");
}

TEST_F(JobQueueTest, ARunningJobLearnsThatItIsCancelled) {
  queue->submit("id", 1, "", false);
  const Job job = queue->take().value();
  EXPECT_FALSE(job.stop.stop_requested());
  EXPECT_TRUE(queue->cancel("id"));
  EXPECT_TRUE(job.stop.stop_requested());
  queue->finish(job, "late");
  EXPECT_EQ(queue->find("id").value().state, JobState::cancelled);
  EXPECT_FALSE(queue->cancel("id"));
}

TEST_F(JobQueueTest, AJobThatWasInterruptedTwiceRunsAlone) {
  for (const char* id : {"suspect", "other"}) queue->submit(id, 1, "", false);
  for (int kill = 0; kill < 2; ++kill) {
    queue->take();
    queue.emplace(path, 4);
  }
  const Job suspect = queue->take().value();
  EXPECT_EQ(suspect.interruptions, 2);
  auto next = std::async(std::launch::async, [&] { return queue->take().value().id; });
  EXPECT_EQ(next.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  queue->finish(suspect, "");
  EXPECT_EQ(next.get(), "other");
}

TEST_F(JobQueueTest, WaitsEndWithAResultOrWhenItCloses) {
  queue->submit("id", 1, "", false);
  auto result = std::async(std::launch::async, [&] { return queue->find("id", 600).value().result; });
  queue->finish(queue->take().value(), "result");
  EXPECT_EQ(result.get(), "result");
  auto next = std::async(std::launch::async, [&] { return queue->take(); });
  queue->close();
  EXPECT_FALSE(next.get());
}

}  // namespace
}  // namespace kw
