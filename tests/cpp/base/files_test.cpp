#include "base/files.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/digest.h"
#include "base/error.h"

namespace kw {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::string fresh_path(const std::string& name) { return testing::TempDir() + std::to_string(getpid()) + "/" + name; }

TEST(Files, WritingMakesFoldersAndReplaces) {
  const std::string path = fresh_path("nested/größe.py");
  write_file(path, "a much longer first version");
  write_file(path, std::string_view("b\0\r\n", 4));
  EXPECT_EQ(read_file(path), std::string("b\0\r\n", 4));
}

TEST(Files, WritingFollowsALink) {
  write_file(fresh_path("target"), "old");
  ASSERT_EQ(symlink("target", fresh_path("link").c_str()), 0);
  write_file(fresh_path("link"), "new");
  EXPECT_EQ(read_file(fresh_path("target")), "new");
}

TEST(Files, ErrorsNameTheFileAndTheCause) {
  EXPECT_THAT([] { read_file(fresh_path("absent")); }, ThrowsMessage<UserError>(HasSubstr("absent: No such file")));
  write_file(fresh_path("folder/file"), "");
  EXPECT_THAT([] { read_file(fresh_path("folder")); }, ThrowsMessage<UserError>(HasSubstr("folder: Is a directory")));
  EXPECT_THAT([] { write_file(fresh_path("folder"), ""); }, ThrowsMessage<UserError>(HasSubstr("Is a directory")));
}

TEST(Files, AppendingStartsANewLineAfterACutOne) {
  const std::string path = fresh_path("log");
  write_file(path, "whole\ncut");
  append_line(path, "next");
  append_line(path, "last");
  EXPECT_EQ(read_file(path), "whole\ncut\nnext\nlast\n");
}

TEST(Digest, IsSha256OfATextOrAFile) {
  EXPECT_EQ(digest("abc"), "ba7816bf8f01cfea414140de5dae2223");
  EXPECT_EQ(first_digest("a"), "af63dc4c8601ec8c");
  const std::string path = testing::TempDir() + "kernelwright-digest";
  const std::string text(3'000'001, 'x');
  write_file(path, text);
  EXPECT_EQ(digest_of_file(path), digest(text));
  std::remove(path.c_str());
}

}  // namespace
}  // namespace kw
