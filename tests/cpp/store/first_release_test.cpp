#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "store/archive.h"
#include "store/job_queue.h"
#include "store/json_lines.h"
#include "store/tuning_cache.h"

namespace kw {
namespace {

/// A copy of a state folder that version 0.1.0 wrote.
class FirstRelease : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::copy("first_release/home", home); }
  void TearDown() override { std::filesystem::remove_all(home); }

  const std::string home = testing::TempDir() + "kernelwright-first-" + std::to_string(getpid());
};

TEST_F(FirstRelease, TheArchiveStillHoldsEachTextOnce) {
  Archive archive(home + "/archive.sqlite");
  ASSERT_EQ(archive.attempt_numbers().size(), 7);
  const std::array<std::string_view, 4> applied{};
  Database tables(home + "/archive.sqlite", applied);
  const std::vector<Database::Row> sources = tables.run("SELECT digest, text FROM sources");
  for (const Database::Row& row : sources) EXPECT_EQ(text_in(row, 0), digest(text_in(row, 1)));
  for (const int64_t number : archive.attempt_numbers()) {
    Attempt attempt = archive.find(number).value_or(Attempt{});
    archive.add(attempt);
  }
  EXPECT_EQ(tables.run("SELECT digest, text FROM sources"), sources);
}

TEST_F(FirstRelease, TheQueueKeepsItsResultsAndItsWaitingJobs) {
  JobQueue queue(home + "/queue.sqlite", 10);
  EXPECT_NE(queue.find("done").value_or(Job{}).result.find("\"pass\""), std::string::npos);
  ASSERT_EQ(queue.pending(), 2);
  for (const char* id : {"running", "waiting"}) EXPECT_EQ(queue.take().value_or(Job{}).id, id);
}

TEST_F(FirstRelease, TheTuningCacheKeepsItsTimes) {
  const TuningCache cache(home + "/tuning.jsonl");
  const auto lines = read_json_lines(home + "/tuning.jsonl");
  ASSERT_GE(lines.size(), 5);
  for (const auto& line : lines) {
    const TuningKey key{line.at("device"), line.at("kind"), line.at("subject"), line.value("schedule", "")};
    EXPECT_TRUE(cache.find(key).value_or(TuningRecord{}).reading.ms) << line;
  }
}

}  // namespace
}  // namespace kw
