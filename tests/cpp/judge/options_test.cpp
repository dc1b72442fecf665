#include "judge/options.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"

namespace kw {
namespace {

TEST(ExtractCode, TakesTheLastBlockThatDefinesTheClass) {
  EXPECT_EQ(extract_code("```\nclass ModelNew: a\n```\nNo:\r\n```python\r\nclass ModelNew: b\r\n```\n```sh\nls\n```",
                         "ModelNew"),
            "class ModelNew: b\n");
}

TEST(ExtractCode, TakesIndentedAndUnfinishedBlocks) {
  EXPECT_EQ(extract_code("1. Code:\n   ```py\n   class ModelNew:\n       pass", "ModelNew"),
            "class ModelNew:\n    pass\n");
}

TEST(ExtractCode, LeavesCodeThatQuotesABlock) {
  const std::string code = "'''\n```\nusage\n```\n'''\nclass ModelNew: pass\n";
  EXPECT_EQ(extract_code(code, "ModelNew"), code);
}

TEST(Peers, KeepTheNameOfTheirSet) {
  for (const char* name : {"none", "compile", "graphs", "cudnn", "all"}) EXPECT_EQ(name_of(peers_named(name)), name);
  EXPECT_THAT(peers_named("graphs"), testing::ElementsAre(Peer::compile, Peer::reduce_overhead));
  EXPECT_THROW(peers_named("eager"), UserError);
}

TEST(ReadSource, CleansTextAndNamesTheLineThatIsNotText) {
  const std::string path = testing::TempDir() + "kernelwright-source-" + std::to_string(getpid());
  write_file(path, "\xEF\xBB\xBFé = 1\r\ny = 2\r");
  EXPECT_EQ(read_source(path).text, "é = 1\ny = 2\n");
  write_file(path, "x = 1\n# caf\xE9\n");
  EXPECT_THAT([&] { read_source(path); }, testing::ThrowsMessage<UserError>(testing::HasSubstr(path + ":2:")));
  unlink(path.c_str());
}

}  // namespace
}  // namespace kw
