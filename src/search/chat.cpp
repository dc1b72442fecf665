#include "search/chat.h"

#include <fmt/core.h>
#include <httplib.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/error.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr int kTries = 6;
constexpr double kLongestPauseS = 600;
constexpr int kConnectS = 20;
constexpr int kReplyS = 1800;

/// Retry-After is a number of seconds or a date.
double pause_for(const std::string& retry_after, int failures) {
  std::tm date{};
  if (strptime(retry_after.c_str(), "%a, %d %b %Y %H:%M:%S GMT", &date) != nullptr) {
    return std::max(0.0, std::difftime(timegm(&date), std::time(nullptr)));
  }
  char* end = nullptr;
  const double seconds = std::strtod(retry_after.c_str(), &end);
  return end != retry_after.c_str() && seconds >= 0 ? seconds : 0.25 * (1 << failures);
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
    Json request = {{"model", endpoint_.model}, {"messages", Json::array()}, {"max_tokens", most_tokens}};
    for (const ChatMessage& message : messages) {
      request["messages"].push_back({{"role", message.role}, {"content", message.content}});
    }
    if (endpoint_.temperature) request["temperature"] = *endpoint_.temperature;
    for (int failures = 1;; ++failures) {
      const httplib::Result response = post(request);
      const int status = response ? response->status : 0;
      if (status == 200) {
        if (const std::optional<ChatReply> reply = reply_in(response->body)) return *reply;
      }
      // OpenAI's reasoning models know the limit only by its newer name, and say so.
      if (status == 400 && request.contains("max_tokens") &&
          response->body.find("max_completion_tokens") != std::string::npos) {
        request.erase("max_tokens");
        request["max_completion_tokens"] = most_tokens;
        continue;
      }
      const double pause_s = pause_for(response ? response->get_header_value("Retry-After") : "", failures);
      const bool passing = status == 0 || status == 200 || status == 408 || status == 429 || status >= 500;
      if (!passing || failures >= kTries || pause_s > kLongestPauseS) {
        if (!response) throw ChatFailure(fmt::format("no answer from {}: {}", origin_, to_string(response.error())));
        throw ChatFailure(fmt::format("{} answered {}: {:.300}", origin_, status, without_key(response->body)));
      }
      std::this_thread::sleep_for(std::chrono::duration<double>(pause_s));
    }
  }

 private:
  httplib::Result post(const Json& request) const {
    httplib::Client client(origin_);
    client.set_connection_timeout(kConnectS);
    client.set_read_timeout(kReplyS);
    if (!endpoint_.key.empty()) client.set_bearer_token_auth(endpoint_.key);
    return client.Post(path_, json_line(request), "application/json");
  }

  std::string without_key(std::string text) const {
    // A shorter key is a placeholder for a local server, and may well be a word of the code.
    constexpr size_t kShortestSecret = 8;
    if (endpoint_.key.size() < kShortestSecret) return text;
    for (size_t at = 0; (at = text.find(endpoint_.key, at)) != std::string::npos;) {
      text.replace(at, endpoint_.key.size(), "[key]");
    }
    return text;
  }

  std::optional<ChatReply> reply_in(const std::string& body) const {
    try {
      const Json json = Json::parse(body);
      const Json& choice = json.at("choices").at(0);
      const Json content = choice.at("message").value("content", Json());
      ChatReply reply{content.is_null() ? "" : without_key(content), choice.value("finish_reason", Json()) == "length"};
      const Json usage = json.value("usage", Json());
      if (usage.contains("total_tokens") && usage["total_tokens"].is_number_unsigned()) {
        reply.tokens = usage["total_tokens"].get<uint32_t>();
      }
      return reply;
    } catch (const Json::exception&) {
      return std::nullopt;
    }
  }

  ChatEndpoint endpoint_;
  std::string origin_;
  std::string path_;
};

}  // namespace

Chat open_chat(const ChatEndpoint& endpoint) { return Connection(endpoint); }

}  // namespace kw
