#include "search/writing/chat.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <random>
#include <regex>
#include <thread>

#include "base/error.h"
#include "base/wall_clock.h"
#include "search/writing/http_client.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// For a failure that may be this request's own, or a wrong URL's.
constexpr int kTries = 6;
constexpr double kLongestPauseS = 30;

/// The member, or null where `json` is no object or lacks it.
Json member(const Json& json, const char* name) { return json.contains(name) ? json[name] : Json(); }

std::string text_in(const Json& json) { return json.is_string() ? json.get<std::string>() : ""; }

/// A message's content is a string, or a list of parts, of which some are thinking.
void add_content(const Json& content, std::string& text, std::string& reasoning) {
  text += text_in(content);
  for (const Json& part : content.is_array() ? content : Json::array()) {
    const std::string type = text_in(member(part, "type"));
    const bool is_thinking =
        type == "thinking" || type == "reasoning" || type == "reasoning_text" || member(part, "thought") == true;
    (is_thinking ? reasoning : text) += text_in(part) + text_in(member(part, "text"));
    if (part.contains("thinking")) add_content(part["thinking"], reasoning, reasoning);
  }
}

std::optional<int64_t> tokens_in(const Json& usage) {
  const auto count = [&](const char* name) -> int64_t {
    return member(usage, name).is_number_unsigned() ? usage[name].get<uint32_t>() : 0;
  };
  const int64_t total = std::max(count("total_tokens"), count("prompt_tokens") + count("completion_tokens"));
  return total > 0 ? std::optional(total) : std::nullopt;
}

Json first_choice(const Json& body) {
  const Json choices = member(body, "choices");
  return choices.is_array() && !choices.empty() ? choices[0] : Json();
}

/// Empty unless the model's reply came to an end of its own, or to the limit.
std::optional<ChatReply> reply_in(const Json& body) {
  const Json choice = first_choice(body);
  const Json message = member(choice, "message");
  const std::string ending = text_in(member(choice, "finish_reason"));
  const bool has_failed = ending == "error" || ending == "abort" || ending == "insufficient_system_resource";
  if (!message.is_object() || has_failed || !member(choice, "error").is_null()) return std::nullopt;
  ChatReply reply{.cut_off = ending == "length" || ending == "model_length",
                  .tokens = tokens_in(member(body, "usage"))};
  reply.reasoning = text_in(member(message, "reasoning_content"));
  if (reply.reasoning.empty()) reply.reasoning = text_in(member(message, "reasoning"));
  add_content(member(message, "content"), reply.text, reply.reasoning);
  return reply;
}

/// A router that has already sent 200 puts its provider's status in the body.
int status_of(const HttpAnswer& answer, const Json& body) {
  const Json code = member(member(body.contains("error") ? body : first_choice(body), "error"), "code");
  return answer.status == 200 && code.is_number_unsigned() && code >= 400 && code < 600 ? code.get<int>()
                                                                                        : answer.status;
}

/// It grows, and differs a little among conversations that failed together.
double pause_after(int failures) {
  std::random_device entropy;
  return std::min(kLongestPauseS, std::ldexp(0.25, std::min(failures, 10))) *
         std::uniform_real_distribution(0.8, 1.2)(entropy);
}

/// Asks for the limit in the next way that an endpoint may take. False if none is left.
bool reword_limit(Json& request, const HttpAnswer& refusal) {
  // OpenAI's reasoning models know the limit only by its newer name, and say so.
  if (request.contains("max_tokens") && refusal.body.find("max_completion_tokens") != std::string::npos) {
    const Json limit = request["max_tokens"];
    request.erase("max_tokens");
    request["max_completion_tokens"] = limit;
    return true;
  }
  // The limit may be more than the model can write. Without one, the endpoint takes its own, which is then lower.
  return request.erase("max_tokens") + request.erase("max_completion_tokens") > 0;
}

class Connection {
 public:
  explicit Connection(ChatEndpoint endpoint) : endpoint_(std::move(endpoint)) {
    std::smatch parts;
    static const std::regex form(R"((https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?)(/[^?]*?)??/*(\?.*)?)");
    if (!std::regex_match(endpoint_.url, parts, form)) throw UserError("--llm takes a URL such as https://host/v1");
    origin_ = parts[1];
    path_ = parts[2].length() > 1 ? parts[2].str() : "/v1";
    if (!path_.ends_with("/chat/completions")) path_ += "/chat/completions";
    path_ += parts[3];
  }

  ChatReply operator()(const std::vector<ChatMessage>& messages, int64_t most_tokens) const {
    Json request = {{"model", endpoint_.model}, {"messages", messages_json(messages)}, {"max_tokens", most_tokens}};
    if (endpoint_.temperature) request["temperature"] = *endpoint_.temperature;
    std::optional<WallClock> outage;
    for (int failures = 0, strikes = 0;;) {
      const HttpAnswer answer = post_json(origin_ + path_, json_line(request), endpoint_.key);
      const Json body = Json::parse(answer.body, nullptr, /*allow_exceptions=*/false);
      if (std::optional<ChatReply> reply = answer.status == 200 ? reply_in(body) : std::nullopt) {
        *has_replied_ = true;
        return {without_key(reply->text), reply->cut_off, reply->tokens, without_key(reply->reasoning)};
      }
      const int status = status_of(answer, body);
      if ((status == 400 || status == 422) && reword_limit(request, answer)) continue;

      const std::string what =
          status == 0 ? fmt::format("no answer from {}: {}", origin_, answer.body)
                      : fmt::format("{} answered {}: {:.300}", origin_, answer.status, without_key(answer.body));
      const bool is_unpaid = member(member(body, "error"), "code") == "insufficient_quota";
      const bool may_pass = status == 0 || status == 200 || status == 408 || status == 429 || status >= 500;
      const bool is_busy = status == 429 || status == 503 || status == 529;
      const bool is_down = *has_replied_ && (status == 0 || status == 502 || status == 504);
      if (!may_pass || is_unpaid || answer.is_hopeless || (!is_busy && !is_down && ++strikes >= kTries))
        throw ChatFailure(what);

      if (!outage) outage.emplace();
      const double left_s = endpoint_.patience_s - outage->seconds();
      if (left_s <= answer.retry_after_s.value_or(0)) throw ChatFailure(what);
      const double pause_s = answer.retry_after_s.value_or(std::min(left_s, pause_after(++failures)));
      if (pause_s >= 1) endpoint_.progress(fmt::format("trying again in {:.0f} s: {}", pause_s, what));
      std::this_thread::sleep_for(std::chrono::duration<double>(pause_s));
    }
  }

 private:
  std::string without_key(std::string text) const {
    // A shorter key is a placeholder for a local server, and may well be a word of the code.
    constexpr size_t kShortestSecret = 8;
    if (endpoint_.key.size() < kShortestSecret) return text;
    for (size_t at = 0; (at = text.find(endpoint_.key, at)) != std::string::npos;) {
      text.replace(at, endpoint_.key.size(), "[key]");
    }
    return text;
  }

  ChatEndpoint endpoint_;
  std::string origin_;
  std::string path_;
  std::shared_ptr<std::atomic<bool>> has_replied_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace

Json messages_json(const std::vector<ChatMessage>& messages) {
  Json list = Json::array();
  for (const ChatMessage& message : messages) list.push_back({{"role", message.role}, {"content", message.content}});
  return list;
}

Chat open_chat(const ChatEndpoint& endpoint) { return Connection(endpoint); }

}  // namespace kw
