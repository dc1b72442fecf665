#include "store/database.h"

#include <gmock/gmock.h>
#include <sqlite3.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <thread>

#include "base/error.h"
#include "base/files.h"

namespace kw {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 1> kSchema{"CREATE TABLE t (a)"};

/// Runs `work` in another process, and says whether it returned true.
bool in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    try {
      _exit(work() ? 0 : 1);
    } catch (const UserError&) {
      _exit(1);
    }
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

class DatabaseTest : public testing::TestWithParam<Disk> {
 protected:
  void TearDown() override { fs::remove_all(folder); }

  Database open() const { return {path, kSchema, GetParam()}; }
  int64_t count() const { return number_in(open().run("SELECT count(*) FROM t").at(0), 0); }

  /// As a backup does.
  void read_every_file() const {
    for (const fs::directory_entry& file : fs::directory_iterator(folder)) read_file(file.path());
  }

  /// With SQLite's own locks, and no waiting.
  bool another_program_runs(const char* sql) const {
    return in_child([&] {
      sqlite3* other = nullptr;
      sqlite3_open(path.c_str(), &other);
      const int status = sqlite3_exec(other, sql, nullptr, nullptr, nullptr);
      sqlite3_close(other);
      return status == SQLITE_OK;
    });
  }

  const std::string folder = testing::TempDir() + "database" + std::to_string(getpid());
  const std::string path = folder + "/a.sqlite";
};

TEST_P(DatabaseTest, OpeningAndClosingItsFilesLosesNoRow) {
  Database database = open();
  for (int round = 1; round <= 3; ++round) {
    database.run("INSERT INTO t VALUES (1)");
    read_every_file();
    ASSERT_TRUE(another_program_runs("INSERT INTO t VALUES (2)"));
    database.run("INSERT INTO t VALUES (3)");
    EXPECT_TRUE(in_child([&] { return count() == 3 * round; }));
  }
}

TEST_P(DatabaseTest, OpeningAndClosingItsFilesLetsNoWriterIntoATransaction) {
  Database database = open();
  database.transaction([&] {
    database.run("INSERT INTO t VALUES (1)");
    read_every_file();
    EXPECT_FALSE(another_program_runs("BEGIN IMMEDIATE"));
    EXPECT_TRUE(another_program_runs("SELECT * FROM t"));
  });
  EXPECT_TRUE(another_program_runs("BEGIN IMMEDIATE"));
}

TEST_P(DatabaseTest, AForkedChildThatClosesItLeavesItsParentsLocks) {
  std::optional<Database> database = open();
  database->run("INSERT INTO t VALUES (1)");
  ASSERT_TRUE(in_child([&] {
    database.reset();
    return true;
  }));
  ASSERT_TRUE(another_program_runs("INSERT INTO t VALUES (2)"));
  database->run("INSERT INTO t VALUES (3)");
  EXPECT_TRUE(in_child([&] { return count() == 3; }));
}

TEST_P(DatabaseTest, WritersThatStartTogetherOnALeftLogLoseNothing) {
  ASSERT_TRUE(in_child([&] {
    Database killed(path, kSchema, Disk::local);
    killed.run(
        "INSERT INTO t SELECT zeroblob(5000) FROM (WITH RECURSIVE n(i) AS "
        "(SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 4000) SELECT i FROM n)");  // two regions of the index
    killed.run("INSERT INTO t VALUES (1)");
    _exit(0);
    return true;
  }));
  ASSERT_TRUE(fs::exists(path + "-wal"));
  {
    std::array<std::jthread, 4> writers;
    for (std::jthread& writer : writers) {
      writer = std::jthread([&] {
        for (int i = 0; i < 5; ++i) EXPECT_NO_THROW(open().run("INSERT INTO t VALUES (1)"));
      });
    }
  }
  EXPECT_EQ(count(), 4021);
  EXPECT_EQ(text_in(open().run("PRAGMA integrity_check").at(0), 0), "ok");
  // Not by what this opening asks for: the machine that serves a folder may see it as local.
  EXPECT_EQ(text_in(Database(path, kSchema, Disk::local).run("PRAGMA journal_mode").at(0), 0),
            GetParam() == Disk::local ? "wal" : "delete");
}

INSTANTIATE_TEST_SUITE_P(Disks, DatabaseTest, testing::Values(Disk::local, Disk::remote));

TEST(Disks, AFileSystemThatIsNotKnownIsRemote) {
  EXPECT_EQ(disk_of("/proc/absent/a.sqlite"), Disk::remote);
  EXPECT_EQ(disk_of("/dev/shm/absent/a.sqlite"), Disk::local);
}

}  // namespace
}  // namespace kw
