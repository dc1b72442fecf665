#include <gmock/gmock.h>

#include "syntax/python_forms.h"
#include "syntax/text_edits.h"

namespace kw {
namespace {

using testing::ElementsAre;

TEST(PythonTree, StatementsEndBeforeTheirComments) {
  const PythonTree tree("# c\nx = (1,\n 2)  # )\n\ns = 'a\\\n# b'\nif x:\n\ty\n\tz  # last\n\t# after\n");
  const std::vector<PythonNode> statements = tree.statements();
  ASSERT_EQ(statements.size(), 3);
  EXPECT_EQ(statements[1].line(), 5);
  EXPECT_EQ(statements[2].text(), "if x:\n\ty\n\tz");
  EXPECT_EQ(statements[0].lines(), "x = (1,\n 2)  # )\n");
  EXPECT_FALSE(statements[0]["body"].child(0).parent());
}

TEST(PythonTree, ReadsImportsAndTargets) {
  const PythonTree tree("import a.b, c as d\nfrom .e import (f, g as h)\ni = j, (k, l.m) = n[0] = 1\n");
  std::vector<std::string> names;
  for (const PythonImport& one : imports_in(tree.root())) names.push_back(one.module + ":" + one.name());
  EXPECT_THAT(names, ElementsAre("a.b:a", "c:d", ".e:f", ".e:h"));
  EXPECT_THAT(assigned_names(tree.statements()[2]), ElementsAre("i", "j", "k"));
}

TEST(PythonTree, NoDepthCostsStack) {
  const PythonTree tree(std::string(100'000, '[') + std::string(100'000, ']'));
  EXPECT_EQ(tree.root().all("list").size(), 100'000);
}

TEST(TextEdits, SetKeywordsAndLeaveTheRest) {
  const std::string source = "f()\ng(1, n=2)  # n=2\n";
  const PythonTree tree(source);
  TextEdits edits;
  for (const PythonNode call : tree.root().all("call")) edits.push_back(setting_keyword(call, "n", "3"));
  EXPECT_EQ(edited(source, edits), "f(n=3)\ng(1, n=3)  # n=2\n");
}

}  // namespace
}  // namespace kw
