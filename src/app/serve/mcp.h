#pragma once

#include <functional>
#include <string>

#include "app/serve/service.h"

namespace kw {

/// The service as tools of the Model Context Protocol: its JSON-RPC messages, whatever carries them. Thread-safe.
class McpTools {
 public:
  /// `service` may wait for it to start: only the tools that need it call it.
  McpTools(std::function<Service&()> service, ServeSettings settings)
      : service_(std::move(service)), settings_(std::move(settings)) {}

  /// Waits for the tool, if the message calls one. Empty if no answer is due. `session` tells clients apart.
  std::string answer(const std::string& message, const std::string& session) const;

 private:
  using Json = nlohmann::ordered_json;

  Json result_for(const std::string& method, const Json& parameters, const std::string& job) const;
  Json call(const std::string& tool, Json arguments, const std::string& job) const;
  Json finished(Action action, const Json& arguments, const std::string& job) const;
  Json search(const Json& arguments) const;

  std::function<Service&()> service_;
  ServeSettings settings_;
};

}  // namespace kw
