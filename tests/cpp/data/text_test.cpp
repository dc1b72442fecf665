#include <gmock/gmock.h>

#include <random>
#include <set>

#include "data/corpus/kernel_finder.h"
#include "data/corpus/repository.h"
#include "data/corpus/source_tree.h"
#include "data/faults/injection.h"
#include "data/faults/mutations.h"
#include "data/synth/vocabulary.h"
#include "data/tasks/difficulty.h"
#include "data/tasks/task_text.h"
#include "data/text_diff.h"

namespace kw {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

TEST(TaskText, AnyBytesCanBeRead) {
  const std::vector<std::string> pieces{
      "def ",       "class ", "(", ")",  "'",  "\"\"\"", "\\",      "\n",          " ",
      "@",          "a",      ".", "=",  "#",  "else",   "import ", "from ",       "torch",
      "*",          "{",      "}", "/*", "\t", ",",      "return ", "__global__ ", "get_init_inputs",
      "pallas_call"};
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string text;
    for (size_t count = random() % 30; count > 0; --count) text += pieces[random() % pieces.size()];
    for (const Excerpt& kernel : kernels_in("a.py", text)) ASSERT_FALSE(kernel.name.empty()) << text;
    extract_modules({{"p/a.py", text}});
    operators_in(text);
    mutants_of("import triton\n@triton.jit\ndef k(x):\n  tl.store(x, " + text, Target::Triton);
    in_kernelbook_dialect(text);
  }
}

TEST(TaskText, SettingsAreWrittenIn) {
  const Task task{{"t.py", "n: int = 8\na, b = 1, 2\nc = n * 2\ndef f():\n    n = 3\n"},
                  "",
                  {{"n", "2"}, {"b", "5"}},
                  TaskPrecision::bf16};
  EXPECT_EQ(settled_text(task),
            "n = 2\na, b = 1, 2\nb = 5\nc = n * 2\ndef f():\n    n = 3\n\n# Judged with: --precision bf16\n");
  EXPECT_EQ(settled_text({{"t.py", "n = 8; m = 9"}, "", {{"n", "2"}}}), "n = 8; m = 9\nn = 2\n");
}

TEST(TaskText, Dialects) {
  const std::string paired = "def get_init_inputs():\n    return [[a, 2], {}]  # sizes\n";
  EXPECT_EQ(in_kernelbook_dialect("def get_init_inputs():\n    return [a, 2]  # sizes\n"), paired);
  EXPECT_EQ(in_kernelbook_dialect(paired), paired);
  EXPECT_EQ(in_ascend_dialect("'''a'''\nimport torch\nx = 1\n", true),
            "'''a'''\nimport torch\nimport torch_npu\nx = 1\n");
  EXPECT_EQ(in_ascend_dialect("import torch\nimport torch_npu\n", false), "import torch\n");
}

TEST(TaskText, OperatorsComeInTheOrderOfTheirCalls) {
  EXPECT_THAT(operators_in("class Model(nn.Module):\n  def __init__(self):\n    self.a = torch.nn.Linear(2, 2)\n"
                           "    self.w = nn.Parameter(torch.randn(3))\n  def forward(self, x):  # F.elu(x)\n"
                           "    x = torch.nn.functional.gelu(x)\n    return self.a(x).flip(x.size(0))\n"
                           "def get_inputs():\n  return [torch.rand(2).abs()]\n"),
              ElementsAre("F.gelu", "nn.Linear", "torch.Tensor.flip"));
}

TEST(Difficulty, ThePublicExamplesFallInTheirBands) {
  const auto expect = [](const std::vector<std::string>& operators, int level, int heavy, double least, double most) {
    const Difficulty found = difficulty_of(operators);
    EXPECT_EQ(std::tuple(found.level, found.heavy, found.has_3d), std::tuple(level, heavy, heavy > 0)) << operators[0];
    EXPECT_TRUE(found.score >= least && found.score <= most) << found.score;
  };
  expect({"torch.fmin"}, 1, 0, 1.9, 2.3);
  expect({"torch.topk", "torch.softmax", "torch.gather"}, 2, 0, 4.1, 6.7);
  expect({"nn.Unfold", "torch.std", "F.one_hot", "nn.ParameterDict"}, 2, 0, 4.1, 6.7);
  expect({"nn.Embedding", "F.softplus", "torch.addcmul", "F.log_softmax", "torch.tril"}, 2, 0, 4.1, 6.7);
  expect({"nn.Identity", "nn.Conv3d", "nn.BatchNorm3d"}, 3, 2, 7.8, 9.85);
}

TEST(Vocabulary, HasEachOperatorOnceUnderTheNameThatATaskShows) {
  std::set<std::string> names;
  for (const Phrase& phrase : vocabulary()) {
    EXPECT_TRUE(names.insert(phrase.name()).second) << phrase.code;
    EXPECT_THAT(operators_in("def f(x):\n  " + std::string(phrase.code)), ElementsAre(phrase.name()));
  }
  EXPECT_GE(names.size(), 150);
}

TEST(Faults, EachChangesItsKernelInItsOwnWay) {
  for (const FaultSubject& subject : fault_subjects()) {
    std::set<std::string> texts{kernel_of(subject, nullptr, 128)};
    for (const Fault& fault : subject.faults) EXPECT_TRUE(texts.insert(kernel_of(subject, &fault, 128)).second);
    for (const std::string& text : texts) EXPECT_THAT(text, Not(HasSubstr("$")));
  }
}

TEST(TextDiff, HasHunksWithContext) {
  EXPECT_EQ(unified_diff("a\n", "a\n"), "");
  EXPECT_EQ(unified_diff("1\n2\n3\n4\n5\n6\n7\n8\n9\n", "0\n1\n2\n3\n4\n5\n6\n7\n8\nx"),
            "--- before.py\n+++ after.py\n@@ -1,3 +1,4 @@\n+0\n 1\n 2\n 3\n"
            "@@ -6,4 +7,4 @@\n 6\n 7\n 8\n-9\n+x\n\\ No newline at end of file\n");
  EXPECT_EQ(unified_diff("", "a\n"), "--- before.py\n+++ after.py\n@@ -0,0 +1,1 @@\n+a\n");
  EXPECT_EQ(unified_diff("a", ""), "--- before.py\n+++ after.py\n@@ -1,1 +0,0 @@\n-a\n\\ No newline at end of file\n");
  EXPECT_THAT(unified_diff(std::string_view("\0\n", 2), "a\r\n"), testing::EndsWith("\n+a\r\n"));
}

std::vector<std::string> found_in(const std::string& path, const std::string& content) {
  std::vector<std::string> names;
  for (const Excerpt& kernel : kernels_in(path, content)) names.push_back(kernel.language + " " + kernel.name);
  return names;
}

TEST(KernelFinder, FindsEachLanguageAndNoLookAlike) {
  EXPECT_THAT(found_in("a.py",
                       "import triton\n@triton.autotune(\n [])\n@triton.jit\ndef add(x): pass\n"
                       "def host(x):\n  '''@triton.jit'''\n@jax.jit\ndef other(): pass\n"
                       "src = '''__global__ void inline_one(float* x) { x[0] = 1; }'''\n"),
              ElementsAre("cuda inline_one", "triton add"));
  EXPECT_THAT(found_in("a.py",
                       "import pallas as pl\ndef body(x, o): pass\ndef tile(a_ref, o_ref): pass\n"
                       "class Copy:\n  def __init__(self, a_ref, b_ref): pass\n"
                       "def run(x):\n  return pl.pallas_call(partial(body, 1))(x)\n"),
              ElementsAre("pallas body", "pallas tile"));
  const std::string cuda =
      "// __global__ void no() {}\n__global__ void declared(int);\ntemplate <int N>\n"
      "__global__ void __launch_bounds__(128) scale(float* x) {\n  printf(\"}\");\n}\nint main() {}\n";
  ASSERT_THAT(found_in("a.cu", cuda), ElementsAre("cuda scale"));
  EXPECT_EQ(kernels_in("a.cu", cuda)[0].line, 3);
  EXPECT_THAT(kernels_in("a.cu", cuda)[0].text, testing::EndsWith("\");\n}\n"));
}

TEST(SourceTree, AModuleComesWithWhatItNeedsAndNoMore) {
  const std::vector<ExtractedModule> modules = extract_modules(
      {{"r/p/__init__.py", "from .base import *\n"},
       {"r/p/base.py",
        "import os\nfrom torch import nn\nSIZE = 1\ndef size(): return SIZE\nclass Base(nn.Module): pass\n"},
       {"r/p/net.py",
        "from p import Base\nfrom . import base as b\nSIZE = 2\nclass Plain: pass\n"
        "class Net(Base):\n  def forward(self): return SIZE + b.size()\n"}});
  ASSERT_EQ(modules.size(), 2);
  EXPECT_EQ(
      modules[1].text,
      "from torch import nn\nimport torch\n\n\nSIZE_2 = 1\n\n\ndef size(): return SIZE_2\n\n\n"
      "class Base(nn.Module): pass\n\n\nSIZE = 2\n\n\nclass Net(Base):\n  def forward(self): return SIZE + size()\n");
}

TEST(Licences, AreKnownByTheirWording) {
  EXPECT_THAT(licences_in("   Apache License\r\n   Version 2.0, January 2004"), ElementsAre("Apache-2.0"));
  EXPECT_THAT(
      licences_in("Redistributions in binary form must reproduce; nor may be used to\nendorse or promote products"),
      ElementsAre("BSD-3-Clause"));
  EXPECT_THAT(licences_in("All rights reserved."), ElementsAre());
}

}  // namespace
}  // namespace kw
