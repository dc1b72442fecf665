#include "search/writing/writing.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/parallel.h"
#include "judge/reply/reply.h"

namespace kw {

namespace {

/// Code runs at three to four bytes a token; this errs towards more tokens.
constexpr int64_t kBytesPerToken = 3;
/// No kernel fits in a shorter reply.
constexpr int64_t kFewestReplyTokens = 256;
/// A draft must be this much faster than the kernel that it was to beat.
constexpr double kClearGain = 1.02;

struct Conversation {
  int sample = 0;
  std::vector<ChatMessage> messages;
  std::optional<int64_t> attempt;  ///< its latest
  bool over = false;

  // Of the latest turn.
  std::optional<Draft> draft;
  int64_t tokens = 0;
  std::string warning;
  bool endpoint_failed = false;
};

int64_t tokens_in(const std::string& text) { return static_cast<int64_t>(text.size()) / kBytesPerToken + 1; }

bool ends_inside_a_block(const std::string& text) {
  size_t fences = 0;
  for (size_t at = 0; (at = text.find("```", at)) != std::string::npos; at += 3) ++fences;
  return fences % 2 == 1 || fences == 0;
}

class Writer {
 public:
  Writer(const Chat& chat, const Appraise& appraise, const Assignment& assignment, const WritingLimits& limits)
      : chat_(chat), appraise_(appraise), assignment_(assignment), limits_(limits) {}

  void take_turn(Conversation& conversation, int turn, int64_t allowance) const {
    int64_t prompt_tokens = 0;
    for (const ChatMessage& message : conversation.messages) prompt_tokens += tokens_in(message.content);
    if (allowance - prompt_tokens < std::min(kFewestReplyTokens, limits_.reply_tokens)) {
      return end(conversation, "the token budget is spent");
    }
    ChatReply reply;
    try {
      reply = chat_(conversation.messages, std::min(limits_.reply_tokens, allowance - prompt_tokens));
    } catch (const ChatFailure& failure) {
      conversation.endpoint_failed = true;
      return end(conversation, failure.what());
    }
    conversation.tokens = reply.tokens.value_or(prompt_tokens + tokens_in(reply.reasoning + reply.text));
    const Draft& draft = conversation.draft.emplace(read(reply, turn, conversation));
    if (draft.appraisal.attempt) conversation.attempt = draft.appraisal.attempt;
    // With nothing timed, a pass cannot be bettered.
    const bool passes = draft.appraisal.passes;
    conversation.over =
        draft.appraisal.blameless || (passes && (assignment_.stops_at_a_pass || !draft.appraisal.speedup));
    conversation.messages.resize(1);
    const std::string answer = answer_in(reply.text);
    const bool is_blank = answer.find_first_not_of(" \t\n") == std::string::npos;
    conversation.messages.push_back({"assistant", is_blank ? "(no answer)" : answer});
    conversation.messages.push_back(
        {"user",
         fmt::format("{:.{}}\n{} Reply with the whole file in one fenced Python block.", draft.appraisal.feedback,
                     limits_.feedback_bytes, passes ? "That is right. Make it faster." : "Put that right.")});
  }

 private:
  static void end(Conversation& conversation, const std::string& warning) {
    conversation.over = true;
    conversation.warning = warning;
  }

  Draft read(const ChatReply& reply, int turn, const Conversation& conversation) const {
    Draft draft{.turn = turn, .sample = conversation.sample, .prompt = conversation.messages, .reply = reply};
    const std::string code = code_in_reply(reply.text, assignment_.class_name).value_or("");
    // A Pallas candidate may be a function, which the judge looks for under several names.
    const bool is_function = assignment_.class_name == "pallas_kernel";
    const std::string definition = (is_function ? "def " : "class ") + assignment_.class_name;
    const bool has_class = code.find(is_function ? "def " : assignment_.class_name) != std::string::npos;
    if (reply.cut_off && (!has_class || ends_inside_a_block(answer_in(reply.text)))) {
      draft.appraisal.feedback =
          "Your reply was cut off at the length limit. Think and explain less, and write shorter code.";
    } else if (!has_class) {
      draft.appraisal.feedback = fmt::format("Your reply has no code that defines `{}`.", definition);
    } else {
      draft.code = code;
      draft.appraisal = appraise_(draft, conversation.attempt);
    }
    return draft;
  }

  const Chat& chat_;
  const Appraise& appraise_;
  const Assignment& assignment_;
  const WritingLimits& limits_;
};

}  // namespace

Writing write_kernels(const Chat& chat, const Appraise& appraise, const Assignment& assignment,
                      const WritingLimits& limits) {
  const Writer writer(chat, appraise, assignment, limits);
  std::vector<Conversation> conversations;
  for (int sample = 1; sample <= limits.samples; ++sample) {
    conversations.push_back({sample,
                             {{"user", prompt_for(assignment, limits.feedback_bytes)}},
                             assignment.start ? assignment.start->appraisal.attempt : std::nullopt});
  }
  Writing writing;
  for (int turn = 1; turn <= limits.turns && !conversations.empty(); ++turn) {
    const int64_t allowance = (limits.token_budget - writing.tokens) / std::ssize(conversations);
    parallel_for(conversations.size(), limits.samples,
                 [&](size_t i) { writer.take_turn(conversations[i], turn, allowance); });
    for (Conversation& conversation : conversations) {
      if (const auto draft = std::exchange(conversation.draft, std::nullopt)) writing.drafts.push_back(*draft);
      if (conversation.endpoint_failed) writing.failures.push_back({turn, conversation.sample});
      writing.tokens += std::exchange(conversation.tokens, 0);
      const bool is_news = std::count(writing.warnings.begin(), writing.warnings.end(), conversation.warning) == 0;
      if (!conversation.warning.empty() && is_news) writing.warnings.push_back(conversation.warning);
    }
    if (assignment.stops_at_a_pass && best_draft(writing.drafts, std::nullopt) != nullptr) break;
    std::erase_if(conversations, [](const Conversation& conversation) { return conversation.over; });
  }
  return writing;
}

const Draft* best_draft(const std::vector<Draft>& drafts, const std::optional<Draft>& start) {
  const Draft* best = nullptr;
  double bar = start && start->appraisal.passes ? kClearGain * start->appraisal.speedup.value_or(0) : -1;
  for (const Draft& draft : drafts) {
    if (!draft.appraisal.passes || draft.appraisal.speedup.value_or(0) <= bar) continue;
    best = &draft;
    bar = draft.appraisal.speedup.value_or(0);
  }
  return best;
}

}  // namespace kw
