#include "store/tuning_cache.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"

namespace kw {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class TuningCacheTest : public testing::Test {
 protected:
  void TearDown() override { unlink(path.c_str()); }

  const std::string path = testing::TempDir() + "tuning" + std::to_string(getpid()) + ".jsonl";
  const TuningKey key{"H100", "step", "matmul", "64x64"};
};

TEST_F(TuningCacheTest, AnAnonymousOneWritesNoNameAndNoFailure) {
  TuningCache cache(path, /*is_anonymous=*/true);
  cache.add({.key = key, .reading = {.ms = 1.5}, .task = "secret"});
  cache.add({.reading = {.error = "x * secret"}});
  EXPECT_EQ(cache.find({}).value().reading.error, "x * secret");
  EXPECT_THAT(read_file(path), testing::Not(HasSubstr("secret")));
  EXPECT_EQ(TuningCache(path).find(key).value().reading.ms, 1.5);
}

TEST_F(TuningCacheTest, KeepsMeasurementsBetweenRuns) {
  TuningCache(path).add({.key = key, .reading = {.ms = 1.5, .registers = 128, .spills = 0, .step_ms = {{"a", 1.0}}}});
  const TuningCache cache(path);
  const Reading reading = cache.find(key).value().reading;
  EXPECT_EQ(reading.ms, 1.5);
  EXPECT_EQ(reading.registers, 128);
  EXPECT_EQ(reading.spills, 0);
  EXPECT_EQ(reading.step_ms.at("a"), 1.0);
  EXPECT_FALSE(cache.find({"A100", "step", "matmul", "64x64"}));
}

TEST_F(TuningCacheTest, LastLineCountsAndDamageIsPassedOver) {
  TuningCache(path).add({.key = key, .reading = {.ms = 1.5}});
  write_file(path, "\xEF\xBB\xBF" + read_file(path) + "\r\n{\"format\": 2, \"ms\": \"new\"}\r\n{\"format\": 1, \"ki");
  TuningCache(path).add({.key = key, .reading = {.error = "not UTF-8: \xFF"}});
  const Reading reading = TuningCache(path).find(key).value().reading;
  EXPECT_FALSE(reading.ms);
  EXPECT_THAT(reading.error, HasSubstr("not UTF-8"));
}

TEST_F(TuningCacheTest, RefusesAnotherKindOfFile) {
  write_file(path, "import torch\n");
  EXPECT_THAT([&] { TuningCache{path}; }, ThrowsMessage<UserError>(HasSubstr(".jsonl:1: expected a JSON object")));
  write_file(path, "{\"task\": \"relu\"}\n");
  EXPECT_THAT([&] { TuningCache{path}; }, ThrowsMessage<UserError>(HasSubstr("is not a tuning cache")));
}

}  // namespace
}  // namespace kw
