#include "judge/reply/reply.h"

#include <gmock/gmock.h>

#include <random>

namespace kw {
namespace {

const std::string kImports = "import torch\nimport triton\nimport triton.language as tl\n";
const std::string kKernel = "@triton.jit\ndef double(x, y, BLOCK: tl.constexpr):\n    tl.store(y, 2 * tl.load(x))\n";
const std::string kClass =
    "class ModelNew(torch.nn.Module):\n    def forward(self, x):\n        y = torch.empty_like(x)\n"
    "        double[(1,)](x, y, BLOCK=4)\n        return y\n";
const std::string kFile = kImports + kKernel + kClass;
const std::string kDraft = "class ModelNew:\n    draft = True\n";
const std::string kUsage = "import torch\nx = torch.ones(4)\ny = ModelNew()(x)\nprint(y)\n";

std::string fenced(const std::string& code, const std::string& language = "python") {
  return "```" + language + "\n" + code + "```\n";
}

std::string with_margin(const std::string& margin, const std::string& text) {
  std::string shifted;
  for (const char c : text) shifted += (shifted.empty() || shifted.back() == '\n' ? margin : "") + c;
  return shifted;
}

std::string code(const std::string& reply) { return code_in_reply(reply, "ModelNew").value_or("(none)"); }

TEST(Reply, FencesAreFoundHoweverTheyAreWritten) {
  const std::string unended = kFile.substr(0, kFile.size() - 1);
  for (const std::string& reply : {
           "Here's the file: " + fenced(kFile) + "That's all.",
           "1. Code:\n" + with_margin("      ", fenced(kFile)),
           "```python\n" + with_margin("    ", kFile) + "```",
           with_margin("> ", fenced(kFile)),
           "<answer>" + fenced(kFile, "Python3") + "</answer>",
           "```py\n" + unended + "``` and so on",
           "~~~python\n" + kFile + "~~~\n",
           "```python title=\"new.py\"\n" + unended,
           "```python " + kFile + "```",
           "````markdown\nThe file:\n" + fenced(kFile) + "````\n",
           "Use ```python fences, you said, and ```x``` is inline.\n" + fenced(kFile, ""),
           "```python\n" + kDraft + "```python\n" + kFile + "```",
           fenced("'''never closed\n") + fenced(kFile),
           fenced("__global__ void f() {}\n", "cpp") + fenced(kFile, "cuda") + fenced("python new.py\n", "bash"),
           "Sure! Here it is:\n" + kFile + "It doubles x, and that's it.\n",
           "Here it is:\n\n" + with_margin("    ", kFile) + "Done.",
           "<answer>\n" + kFile + "</answer>",
           kFile + fenced("python new.py\n", "sh"),
       }) {
    EXPECT_EQ(code(reply), kFile) << reply;
  }
  EXPECT_EQ(code("No:\r\n```python\r\nclass ModelNew: b\r\n```\r\n"), "class ModelNew: b\n");
}

TEST(Reply, SourceStaysAsItIs) {
  for (const std::string& source : {
           "'''Usage:\n```\nclass ModelNew: 0\n```\nThat's all.\n'''\n" + kFile,
           "# A `kernel`, with no <think>\nTAG = '</think>'\n" + kFile,
           "BLOCK: int = 4\nN, M = 1, 2\n" + kFile + "print(N)\n",
           "if size == 2:\n" + with_margin("    ", kFile) + "else:\n" + with_margin("    ", kFile),
           "imprt torch\n" + kFile + "def (\n",
           kFile + "x = 'unterminated\n",
       }) {
    EXPECT_EQ(code(source), source);
    EXPECT_EQ(code(fenced(source)), source);
  }
}

TEST(Reply, ThinkingIsNeverTheAnswer) {
  const std::string draft = "Let's try:\n" + fenced(kDraft);
  for (const std::string& thinking :
       {"<think>" + draft + "</think>", draft + "That's wrong.</think>", "<think>\n```python\n" + kDraft + "</think>\n",
        "```python\n" + kDraft + "</think>\n", "[THINK]" + draft + "[/THINK]",
        "<think></think><thinking>" + draft + "</thinking>",
        "<|channel|>analysis<|message|>" + draft + "<|end|><|start|>assistant<|channel|>final<|message|>"}) {
    EXPECT_EQ(code(thinking + fenced(kFile)), kFile) << thinking;
    EXPECT_EQ(code(thinking + "Here is the fi"), "(none)") << thinking;
    EXPECT_EQ(code(thinking + "```python\nimport torch"), "import torch\n") << thinking;
  }
  EXPECT_EQ(code("<think>" + draft + "Wait, that"), "(none)");
  EXPECT_EQ(code("<think>\n" + kFile), "(none)");
  EXPECT_EQ(code(fenced(kFile) + "<think>" + draft), kFile);
  EXPECT_EQ(code("I need no `<think>` here.\n" + fenced(kFile)), kFile);
  EXPECT_EQ(answer_in("<think>a\nb</think>c\nd"), "c\nd\n");
}

TEST(Reply, ProseIsNoCode) {
  for (const char* reply : {"", "I can't do better.", "no\n", "import the module, then run it", "```\nSorry.\n```",
                            "```bash\nN=1 ls\n```", "```python\n```"}) {
    EXPECT_EQ(code(reply), "(none)") << reply;
  }
}

TEST(Reply, BlocksThatMakeOneProgramAreReadTogether) {
  EXPECT_EQ(code(fenced(kImports) + "Then:\n" + fenced(kKernel) + fenced(kClass) + "Try it:\n" + fenced(kUsage)),
            kImports + "\n" + kKernel + "\n" + kClass);
  EXPECT_EQ(code(fenced(kImports + kClass) + "It needs:\n" + fenced(kKernel)), kImports + kClass + "\n" + kKernel);
  EXPECT_EQ(code(fenced(kFile) + "Better:\n" + fenced(kKernel) + fenced(kClass)),
            kFile + "\n" + kKernel + "\n" + kClass);
}

TEST(Reply, AClassWithASyntaxErrorIsStillTheAnswer) {
  for (const char* body : {"    def forward(self, x)\n        return x\n", "    y = f(1, [2\n", "    s = 'a\n"}) {
    const std::string broken = std::string("class ModelNew(Module):\n") + body;
    EXPECT_EQ(code(fenced(broken) + fenced("def test():\n    pass\n")), broken);
  }
}

TEST(Reply, AClassMayGoOnInTheNextBlock) {
  const std::string start = "class ModelNew:\n    def __init__(self):\n        self.run = lambda: double()\n";
  const std::string rest = "    def forward(self):\n        return self.run()\n";
  EXPECT_EQ(code(fenced(kKernel) + fenced(start) + fenced(rest) + "Again:" + fenced(rest)),
            kKernel + "\n" + start + rest);
}

TEST(Reply, DraftsExcerptsAndExamplesStayOut) {
  const std::string excerpt = "class ModelNew(torch.nn.Module):\n    ...\n";
  EXPECT_EQ(code(fenced(kDraft) + fenced("y = x * BLOCK\n") + fenced(kFile) + fenced(excerpt) + fenced(kUsage)), kFile);
  EXPECT_EQ(code(fenced(kFile) + "Tests:\n```python\ndef test(x"), kFile);
  EXPECT_EQ(code(fenced("def pallas_kernel(x):\n    return x\n") + fenced("pallas_kernel(1)\n")),
            "def pallas_kernel(x):\n    return x\n");
}

TEST(Reply, NothingBeforeTheEndOfThinkingChangesTheAnswer) {
  const std::vector<std::string> parts{"```", "python", "\n", "'", "\"\"\"", "> ", "~~~", "(", "\\", "#", "é", kDraft};
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string noise;
    for (size_t count = random() % 12; count > 0; --count) noise += parts[random() % parts.size()];
    code(noise);
    ASSERT_EQ(code("<think>" + noise + "</think>\n" + fenced(kFile)), kFile) << noise;
  }
}

}  // namespace
}  // namespace kw
