#pragma once

#include <memory>
#include <string>
#include <thread>

#include "app/serve/mcp.h"
#include "app/serve/service.h"

namespace httplib {
class Server;
}

namespace kw {

bool is_loopback(const std::string& host);

/// The service's routes over HTTP. It takes its port on construction, so that a clash is reported before slow work.
class HttpServer {
 public:
  static constexpr size_t kMostBodyBytes = size_t{4} << 20;

  /// Port 0 is any free one. Unless `token` is empty, every route but /health needs it as a bearer token.
  HttpServer(const std::string& host, int port, std::string token);
  ~HttpServer();

  int port() const { return port_; }
  /// Answers in the background until `stop`. `wait_s` replaces the time for which /evaluate and /v1/jobs usually wait.
  void start(Service& service, const McpTools& tools, std::optional<double> wait_s);
  void stop();

 private:
  std::unique_ptr<httplib::Server> server_;
  std::string token_;
  int port_ = 0;
  std::thread listener_;
};

}  // namespace kw
