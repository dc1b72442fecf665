#include "app/bench/task_folder.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/files.h"

namespace kw {
namespace {

TEST(TaskFolder, FindsTasksInNumericOrderAndNothingElse) {
  const std::string folder = testing::TempDir() + "tasks" + std::to_string(getpid()) + "/";
  for (const char* name : {"b/10_x.py", "b/9_x.py", "größe", "notes.md", ".hidden/a.py", "out/kernels/a.py"}) {
    write_file(folder + name, "def get_inputs(): ...");
  }
  write_file(folder + "__init__.py", "");
  write_file(folder + "LICENSE", "Apache");
  std::vector<std::string> names;
  for (const TaskFile& task : find_tasks(folder, {folder + "out", ""})) names.push_back(task.name);
  EXPECT_THAT(names, testing::ElementsAre("b/9_x", "b/10_x", "größe"));
  EXPECT_EQ(find_tasks(folder + "b/9_x.py", {}).at(0).name, "9_x");
}

TEST(TaskFolder, PatternsSelectByNumberWordOrGlob) {
  const std::string name = "level2/19_Conv2d_ReLU";
  for (const char* pattern :
       {"19", "10-19", "level2/19", "level[12]/1-100", "conv", "*_relu", "level2/*", "level2/", "19_Conv2d_ReLU.py"}) {
    EXPECT_TRUE(selects(pattern, name)) << pattern;
  }
  for (const char* pattern : {"1", "2", "20-30", "level1/19", "level", "gemm", "conv*"}) {
    EXPECT_FALSE(selects(pattern, name)) << pattern;
  }
}

}  // namespace
}  // namespace kw
