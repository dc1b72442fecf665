#include "store/archive.h"

#include <gmock/gmock.h>
#include <sqlite3.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <set>

#include "base/error.h"
#include "base/files.h"

namespace kw {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class ArchiveTest : public testing::Test {
 protected:
  void TearDown() override {
    for (const char* suffix : {"", "-wal", "-shm"}) unlink((path + suffix).c_str());
  }

  const std::string path = testing::TempDir() + "archive" + std::to_string(getpid()) + ".sqlite";
  Attempt attempt{"größe.py",
                  "'); DROP TABLE attempts; --",
                  "{}",
                  std::string("a\0b", 3),
                  R"({"status": "pass"})",
                  "compiler",
                  std::nullopt,
                  "{}"};
};

TEST_F(ArchiveTest, KeepsAttemptsExactlyWithTheirParents) {
  const int64_t first = Archive(path).add(attempt);
  Attempt child = attempt;
  child.candidate = "";
  child.parent = first;
  child.rollout = {"level1/19", "run", 0, "group", R"([{"role": "user", "content": "Write it."}])", "So:", "Hm."};
  Archive archive(path);
  const int64_t second = archive.add(child);
  EXPECT_EQ(archive.find(first), attempt);
  EXPECT_EQ(archive.find(second), child);
  archive.set_feedback(second, child.feedback = "wrong");
  EXPECT_EQ(archive.find(second), child);

  child.parent = second + 100;
  EXPECT_THROW(archive.add(child), UserError);
  EXPECT_EQ(archive.find(second + 1), std::nullopt);
}

TEST_F(ArchiveTest, WritersKilledAtAnyMomentLoseNothingAcknowledged) {
  std::array<int, 2> acknowledgements{};
  ASSERT_EQ(pipe(acknowledgements.data()), 0);
  std::array<pid_t, 4> writers{};
  for (pid_t& writer : writers) {
    writer = fork();
    ASSERT_GE(writer, 0);
    if (writer != 0) continue;
    try {
      for (Archive archive(path);;) {
        const int64_t id = archive.add(attempt);
        if (write(acknowledgements[1], &id, sizeof id) < 0) _exit(1);
      }
    } catch (const UserError&) {
      _exit(1);
    }
  }
  close(acknowledgements[1]);
  std::set<int64_t> ids;
  const auto take = [&](size_t count) {
    for (int64_t id = 0; ids.size() < count && read(acknowledgements[0], &id, sizeof id) == sizeof id;) {
      EXPECT_TRUE(ids.insert(id).second);
    }
  };
  for (const pid_t writer : writers) {
    take(ids.size() + 10);
    kill(writer, SIGKILL);
    int status = 0;
    waitpid(writer, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status)) << "a writer failed by itself";
  }
  take(SIZE_MAX);
  close(acknowledgements[0]);

  EXPECT_GE(ids.size(), 40);
  Archive archive(path);
  for (const int64_t id : ids) EXPECT_EQ(archive.find(id), attempt);
}

TEST_F(ArchiveTest, MigrationsRunOnceAndWhollyOrNotAtAll) {
  std::vector<std::string_view> migrations{"CREATE TABLE t (a); INSERT INTO t VALUES (1)"};
  Database(path, migrations).run("INSERT INTO t VALUES (2)");
  migrations.emplace_back("UPDATE t SET a = a * 10; not SQL");
  EXPECT_THROW(Database(path, migrations), UserError);
  migrations.back() = "UPDATE t SET a = a * 10";
  for (int opening = 0; opening < 2; ++opening) {
    EXPECT_EQ(std::get<int64_t>(Database(path, migrations).run("SELECT sum(a) FROM t")[0][0]), 30);
  }
  migrations.pop_back();
  EXPECT_THAT([&] { Database(path, migrations); }, ThrowsMessage<UserError>(HasSubstr("schema version 2")));
}

TEST_F(ArchiveTest, RefusesOtherFilesUntouched) {
  write_file(path, "not a database, but long enough to have a header");
  EXPECT_THAT([&] { Archive{path}; }, ThrowsMessage<UserError>(HasSubstr("not a database")));
  unlink(path.c_str());

  sqlite3* other = nullptr;
  sqlite3_open(path.c_str(), &other);
  sqlite3_exec(other, "CREATE TABLE recipes (name)", nullptr, nullptr, nullptr);
  sqlite3_close(other);
  const std::string before = read_file(path);
  EXPECT_THAT([&] { Archive{path}; }, ThrowsMessage<UserError>(HasSubstr("another program's")));
  EXPECT_EQ(read_file(path), before);
}

}  // namespace
}  // namespace kw
