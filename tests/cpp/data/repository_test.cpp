#include "data/corpus/repository.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

#include "base/files.h"

namespace kw {
namespace {

namespace fs = std::filesystem;

TEST(Origin, HasTheCommitAndRemoteOfEachKindOfCheckout) {
  std::string scratch = fs::temp_directory_path() / "origin-XXXXXX";
  ASSERT_NE(mkdtemp(scratch.data()), nullptr);
  const std::string script = "set -e; cd '" + scratch + R"('
    unset GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE
    export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_SYSTEM=/dev/null
    git init -q -b main plain && cd plain
    git config submodule.other.url https://example.org/not/this
    git remote add origin git@example.org:a/b.git
    git remote add fork https://example.org/nor/this
    cp -r . ../unborn
    git -c user.name=test -c user.email=test@example.org commit -q --allow-empty -m first
    git rev-parse HEAD > ../commit
    for copy in packed sparse apart; do cp -r . ../$copy; done
    git -C ../packed pack-refs --all
    git -C ../sparse config core.repositoryformatversion 1
    git -C ../sparse sparse-checkout set nothing
    git -C ../apart init -q --separate-git-dir ../elsewhere
    git worktree add -q --detach ../linked)";
  ASSERT_EQ(std::system(script.c_str()), 0);

  const std::string commit = read_file(scratch + "/commit").substr(0, 40);
  for (const std::string name : {"plain", "packed", "sparse", "apart", "linked", "unborn"}) {
    const Origin origin = origin_of_folder(fs::path(scratch) / name);
    EXPECT_EQ(origin.repository, "a/b") << name;
    EXPECT_EQ(origin.link, "https://example.org/a/b") << name;
    EXPECT_EQ(origin.commit, name == "unborn" ? "" : commit) << name;
  }
  fs::remove_all(scratch);
}

}  // namespace
}  // namespace kw
