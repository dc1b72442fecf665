#include "judge/options.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"

namespace kw {
namespace {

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
