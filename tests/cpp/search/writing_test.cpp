#include "search/writing/writing.h"

#include <gmock/gmock.h>

#include <atomic>

namespace kw {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const Assignment kAssignment{.task = "the {class} task", .class_name = "ModelNew", .device = "an H100"};

Draft passing(std::optional<double> speedup) { return {.appraisal = {.passes = true, .speedup = speedup}}; }

TEST(Writing, ThePromptTakesTheTaskAsItIs) {
  Assignment assignment = kAssignment;
  assignment.prompt = "{device}: {task} -> {class} {other}{start}";
  EXPECT_EQ(prompt_for(assignment, 100), "an H100: the {class} task -> ModelNew {other}");
  assignment.start = Draft{.code = "code", .appraisal = {.feedback = "short but then far too long"}};
  EXPECT_THAT(prompt_for(assignment, 5), testing::AllOf(HasSubstr("Mend it"), testing::EndsWith("short\n")));
}

TEST(Writing, StaysWithinTheTokenBudget) {
  std::atomic<int64_t> spent = 0;
  const Chat greedy = [&](const std::vector<ChatMessage>& /*messages*/, int64_t most) {
    spent += 100 + most;
    return ChatReply{"no code", true, 100 + most};
  };
  const Writing writing = write_kernels(greedy, nullptr, kAssignment,
                                        {.samples = 3, .turns = 50, .token_budget = 9000, .reply_tokens = 1000});
  EXPECT_EQ(writing.tokens, spent);
  EXPECT_THAT(writing.tokens, testing::AllOf(testing::Gt(6000), testing::Le(9000)));
  EXPECT_THAT(writing.warnings, ElementsAre("the token budget is spent"));
}

TEST(Writing, ATimedPassIsAskedToGoFasterAndAFaultyTaskEndsIt) {
  std::vector<std::string> last_messages;
  const Chat chat = [&](const std::vector<ChatMessage>& messages, int64_t /*most*/) {
    last_messages.push_back(messages.back().content);
    return ChatReply{"```python\nclass ModelNew: ...\n```"};
  };
  std::vector<std::optional<int64_t>> parents;
  const Appraise appraise = [&](const Draft& draft, std::optional<int64_t> parent) {
    parents.push_back(parent);
    return Appraisal{draft.turn == 1, draft.turn == 2, 1.5, "1.5x", draft.turn};
  };
  EXPECT_EQ(write_kernels(chat, appraise, kAssignment, {.samples = 1, .turns = 9}).drafts.size(), 2);
  EXPECT_THAT(last_messages.at(1), HasSubstr("1.5x\nThat is right. Make it faster."));
  EXPECT_THAT(parents, ElementsAre(std::nullopt, 1));
}

TEST(Writing, ADraftWinsOnlyByAClearMargin) {
  const std::vector<Draft> drafts{{.appraisal = {.speedup = 9}}, passing(1.5), passing(2.02), passing(1.9)};
  EXPECT_EQ(best_draft(drafts, std::nullopt), &drafts[2]);
  EXPECT_EQ(best_draft(drafts, passing(1.8)), &drafts[2]);
  EXPECT_EQ(best_draft(drafts, passing(2)), nullptr);
  const std::vector<Draft> untimed{passing({}), passing({})};
  EXPECT_EQ(best_draft(untimed, passing({})), nullptr);
  EXPECT_EQ(best_draft(untimed, Draft{}), untimed.data());
}

}  // namespace
}  // namespace kw
