#include "data/formats/conversation.h"

#include <fmt/core.h>

#include "base/text.h"
#include "data/json_view.h"
#include "data/tasks/task_text.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

std::string fenced(const std::string& code) {
  std::string fence = "```";
  while (code.find(fence) != std::string::npos) fence += '`';
  return fmt::format("{0}python\n{1}{2}{0}", fence, code, code.ends_with('\n') ? "" : "\n");
}

Json stock_prompt(const Record& answer) {
  const Task& task = answer.task;
  const std::string language = language_of(target_in(answer.code));
  const std::string framework = is_jax(task) ? "JAX" : "PyTorch";
  const std::string interface =
      is_jax(task) ? "Keep its interface and its results."
                   : fmt::format("Define `{}New`, with the same constructor arguments, parameter names and results.",
                                 entry_point_in(task));
  return {
      message("system", fmt::format("You write {} kernels to speed up {} operators.", language, framework)),
      message("user", fmt::format("Rewrite this {} code with {} kernels. {} Reply with the whole file in one fenced "
                                  "Python block.\n\n{}",
                                  framework, language, interface, fenced(settled_text(task))))};
}

/// Empty if the archive does not have it.
Json prompt_of(const Record& record) {
  Json messages = Json::array();
  const Json stored = Json::parse(record.rollout.prompt, nullptr, /*allow_exceptions=*/false);
  for (const Json& said : stored.is_array() ? stored : Json::array()) {
    const Json& content = value_at(said, "content");
    const auto text = [](const Json& part) {
      return part.is_string() ? part.get<std::string>() : text_at(part, "text");
    };
    messages.push_back(message(text_at(said, "role"), join(content, "", text)));
  }
  return messages;
}

Json reply_of(const Record& record) {
  const Rollout& rollout = record.rollout;
  const std::string& whole = rollout.reply.empty() ? record.reply : rollout.reply;
  const std::string thinking = rollout.reasoning.empty() ? "" : "<think>\n" + rollout.reasoning + "\n</think>\n\n";
  return message("assistant", thinking + (whole == record.code && !whole.empty() ? fenced(whole) : whole));
}

std::string feedback_on(const Record& turn) {
  if (!turn.feedback.empty()) return turn.feedback;
  return fmt::format("The judge said:\n{}{}\n{}", feedback_in(turn.verdict), advice_in(turn.verdict),
                     turn.failed() ? "Put that right." : "Make it faster.");
}

}  // namespace

Json message(std::string_view role, const std::string& content) { return {{"content", content}, {"role", role}}; }

Json pair_row(const Record& record, bool with_plan) {
  Json messages = stock_prompt(record);
  const std::string reasons = join(value_at(record.verdict, "plan.explanation"), "\n",
                                   [](const Json& line) { return line.get<std::string>(); });
  const std::string plan = with_plan && !reasons.empty() ? "[Written by a rule] The plan:\n" + reasons + "\n\n" : "";
  messages.push_back(message("assistant", plan + fenced(record.code)));
  return {{"messages", messages}};
}

Json conversation_row(const std::vector<Record>& turns) {
  // A prompt holds all that came before it, unless the client gave the first one again with each turn.
  size_t first = turns.size() - 1;
  const auto adds_nothing = [&](size_t at) {
    return turns[at].rollout.prompt.empty() || turns[at].rollout.prompt == turns[at - 1].rollout.prompt;
  };
  while (first > 0 && adds_nothing(first)) --first;
  Json messages = prompt_of(turns[first]);
  if (messages.empty()) messages = stock_prompt(turns.back());
  for (size_t at = first; at < turns.size(); ++at) {
    messages.push_back(reply_of(turns[at]));
    if (at + 1 < turns.size()) messages.push_back(message("user", feedback_on(turns[at])));
  }
  return {{"messages", messages}};
}

Json preference_row(const Record& chosen, const Record& rejected) {
  const Json prompt = prompt_of(chosen);
  // Words around the code answer a prompt that is not known, and would tell the two apart by their authors.
  const auto answer = [&](const Record& record) {
    return Json::array(
        {prompt.empty() && !record.code.empty() ? message("assistant", fenced(record.code)) : reply_of(record)});
  };
  return {{"prompt", prompt.empty() ? stock_prompt(chosen) : prompt},
          {"chosen", answer(chosen)},
          {"rejected", answer(rejected)},
          {"reason", rejected.failed() ? rejected.status : "slower"}};
}

}  // namespace kw
