#include "data/formats/verifying.h"

#include <gmock/gmock.h>

namespace kw {
namespace {

using Json = nlohmann::ordered_json;

/// A judge whose verdict is the candidate's text.
std::string finding_on(Claim claim) {
  claim.task.source.text = "def get_inputs(): ...";
  Verifier verifier([](const Hearing& hearing) { return Json::parse(hearing.candidate); }, "test");
  return verifier.check(DatasetFormat::repair, claim).finding;
}

const std::string kPasses = R"({"status": "pass", "device": "NVIDIA H100 80GB", "speedup": 2})";
const std::string kSpills = R"({"status": "pass", "diagnosis": [{"kind": "register_spill"}]})";
const std::string kRaises = R"({"status": "compile_error", "message": "a.py:1: OutOfResources: shared memory"})";

TEST(Verifier, AFailureMustShowAsTheRowSays) {
  const auto repair = [](const std::string& wrong, const std::string& failure_class, const std::string& right) {
    return finding_on({.right = right, .wrong = wrong, .failure_class = failure_class});
  };
  EXPECT_EQ(repair(kRaises, "triton.runtime.OutOfResources", kPasses), kSound);
  EXPECT_EQ(repair(kRaises, "TMAAlignmentError", kPasses), kFalseLabel);
  EXPECT_EQ(repair(kRaises, "OutOfResources", kRaises), kFalseLabel);
  EXPECT_EQ(repair(kSpills, "register_spill", kPasses), kSound);
  EXPECT_EQ(repair(kSpills, "register_spill", kSpills), kFalseLabel);
  EXPECT_EQ(repair(kPasses, "register_spill", kPasses), kFalseLabel);
  EXPECT_EQ(repair(kPasses, "bank_conflicts", kPasses), kUnverifiable);
  EXPECT_EQ(repair(R"({"status": "unsupported"})", "", kPasses), kUnverifiable);
}

TEST(Verifier, ASpeedupIsCheckedOnlyOnItsOwnChip) {
  EXPECT_EQ(finding_on({.right = kPasses, .hardware = "H100", .speedup = 2.4}), kSound);
  EXPECT_EQ(finding_on({.right = kPasses, .hardware = "H100", .speedup = 40}), kFalseLabel);
  EXPECT_EQ(finding_on({.right = kPasses, .hardware = "A100", .speedup = 40}), kSound);
}

TEST(Claims, AChatsTaskIsItsLastModuleAndItsCodeTheLastReply) {
  const Claim claim = claim_of(DatasetFormat::chat, Json::parse(R"({"messages": [
      {"role": "user", "content": "Like\n```\ndef get_inputs(): 1\n```\ndo\n  ```\n  import a\ndef get_inputs(): 2\n  ```\nNow."},
      {"role": "assistant", "content": "```\nclass NetNew: 1\n```"}, {"role": "user", "content": "Wrong."},
      {"role": "assistant", "content": "So:\n```python\nclass NetNew: 2\n```"}]})"));
  EXPECT_EQ(claim.task.source.text, "import a\ndef get_inputs(): 2\n");
  EXPECT_EQ(claim.task.entry_point, "Net");
  EXPECT_EQ(claim.right, "class NetNew: 2\n");
}

TEST(Claims, OnlyDataFromTheShapesColumnGetsIntoATask) {
  Json row = {{"Op_Name", "relu"}, {"JAX_Code_Functional", "def relu(x): ..."}, {"Input_Shapes", "[[4, 8]]"}};
  EXPECT_EQ(claim_of(DatasetFormat::archive, row).task.source.text, "def relu(x): ...\n\ninput_shapes = [[4,8]]\n");
  row["Input_Shapes"] = "[print()]";
  EXPECT_EQ(claim_of(DatasetFormat::archive, row).task.source.text, "");
}

}  // namespace
}  // namespace kw
