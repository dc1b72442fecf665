#include "base/staged_file.h"

#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "base/written_files.h"

namespace kw {
namespace {

namespace fs = std::filesystem;
using Naming = StagedFile::Naming;

class StagedFileTest : public testing::TestWithParam<Naming> {
 protected:
  void SetUp() override { write_file(path, "old"); }
  void TearDown() override { fs::remove_all(folder); }

  void write(const std::string& name) const {
    StagedFile staged(name, GetParam());
    staged.file().write_all("new");
    staged.commit();
  }
  void write_until(int signal) const {
    std::signal(signal, SIG_DFL);
    const StagedFile staged(path, GetParam());
    staged.file().write_all("half");
    raise(signal);
  }
  ptrdiff_t files() const { return std::distance(fs::directory_iterator(folder), {}); }

  const std::string folder = testing::TempDir() + "staged" + std::to_string(getpid());
  const std::string path = folder + "/" + std::string(255, 'n');
};

TEST_P(StagedFileTest, KeepsModesAndLinks) {
  chmod(path.c_str(), 0750);
  fs::create_symlink(path, folder + "/link");
  fs::create_symlink("absent", folder + "/dangling");
  write(folder + "/link");
  write(folder + "/dangling");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms{0750});
  EXPECT_EQ(read_file(path) + read_file(folder + "/absent"), "newnew");
  EXPECT_EQ(files(), 4);
}

TEST_P(StagedFileTest, LeavesNothingWhenAbandonedOrInterrupted) {
  StagedFile(path, GetParam()).file().write_all("half");
  EXPECT_EXIT(write_until(SIGINT), testing::KilledBySignal(SIGINT), "");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(files(), 1);
}

TEST_P(StagedFileTest, WhatAKillLeavesGoesAtTheNextWriting) {
  EXPECT_EXIT(write_until(SIGKILL), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(files(), GetParam() == Naming::at_once ? 2 : 1);
  write(path);
  EXPECT_EQ(read_file(path), "new");
  EXPECT_EQ(files(), 1);
}

INSTANTIATE_TEST_SUITE_P(FileSystems, StagedFileTest, testing::Values(Naming::at_commit, Naming::at_once));

TEST(WrittenFiles, ReplaceOnlyWhatIsAsItWasWritten) {
  const std::string folder = testing::TempDir() + "written" + std::to_string(getpid());
  write_file(folder + "/mine", "mine");
  WrittenFiles(folder).write("a/ours", "first");
  WrittenFiles later(folder);
  later.write("a/ours", "second");
  write_file(folder + "/a/ours", "edited");
  EXPECT_THROW(later.write("a/ours", "third"), UserError);
  EXPECT_THROW(later.write("mine", "first"), UserError);
  EXPECT_EQ(read_file(folder + "/mine") + read_file(folder + "/a/ours"), "mineedited");
  fs::remove_all(folder);
}

}  // namespace
}  // namespace kw
