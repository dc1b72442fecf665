#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace kw {

/// An OpenAI-compatible chat endpoint.
struct ChatEndpoint {
  std::string url;  ///< "https://host/v1", with or without "/chat/completions"
  std::string model;
  std::string key;  ///< it goes into the Authorization header, and is struck from everything that comes back
  std::optional<double> temperature;
  double patience_s = 1800;  ///< for a rate limit or an outage to end
  std::function<void(const std::string&)> progress = [](const std::string&) {};
};

struct ChatMessage {
  std::string role;
  std::string content;
};

nlohmann::ordered_json messages_json(const std::vector<ChatMessage>& messages);

struct ChatReply {
  std::string text;
  bool cut_off = false;
  std::optional<int64_t> tokens;  ///< of the prompt and the reply, if the endpoint says
  std::string reasoning;          ///< if it came apart from the text
};

/// The endpoint refused the request, or kept failing.
struct ChatFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Chat = std::function<ChatReply(const std::vector<ChatMessage>& messages, int64_t most_tokens)>;

/// Its requests are tried again after 408, 429, 5xx or a lost connection, when `Retry-After` says or with a growing
/// pause. It may be called from several threads. Throws a UserError for a URL that cannot be one.
Chat open_chat(const ChatEndpoint& endpoint);

}  // namespace kw
