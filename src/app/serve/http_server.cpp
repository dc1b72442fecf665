#include "app/serve/http_server.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <httplib.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace kw {

namespace {

using Dialect = Service::Dialect;
using HttpRequest = httplib::Request;
using HttpResponse = httplib::Response;

/// The library gives each connection a thread for as long as it is open, and cannot watch descriptors past 1,023.
constexpr size_t kConnections = 768;
constexpr int kBacklog = 4096;
constexpr double kMostWaitS = 3600;

void send(HttpResponse& response, const Reply& reply) {
  response.status = reply.status;
  if (!reply.body.empty()) response.set_content(reply.body, reply.type);
  if (reply.status == 429 || reply.status == 503) response.set_header("Retry-After", "5");
  if (reply.status == 401) response.set_header("WWW-Authenticate", "Bearer");
}

double wait_of(const HttpRequest& request, double fallback) {
  if (!request.has_param("wait")) return fallback;
  const std::string text = request.get_param_value("wait");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0' || !(seconds >= 0)) throw UserError("wait must be a number of seconds");
  return std::min(seconds, kMostWaitS);
}

/// Why the request may not be served, if it may not.
std::optional<Reply> refusal(const HttpRequest& request, const std::string& token) {
  // A web page must not get to run code through a server on its visitor's own machine.
  if (request.has_header("Origin")) return error_reply(403, "requests from web pages are refused");
  const std::string given = request.get_header_value("Authorization");
  const std::string wanted = "Bearer " + token;
  if (token.empty() || request.path == "/health" ||
      (given.size() == wanted.size() && CRYPTO_memcmp(given.data(), wanted.data(), wanted.size()) == 0)) {
    return std::nullopt;
  }
  return error_reply(401, "this server needs its bearer token");
}

void answer(const HttpRequest& request, HttpResponse& response, const std::string& token,
            const std::function<Reply()>& route) {
  try {
    const std::optional<Reply> refused = refusal(request, token);
    send(response, refused ? *refused : route());
  } catch (const ServiceRefusal& error) {
    send(response, error_reply(error.status, error.what()));
  } catch (const UserError& error) {
    send(response, error_reply(400, error.what()));
  } catch (const std::exception& error) {
    send(response, error_reply(500, error.what()));
  }
}

/// Counts what arrives, since a chunked or compressed body does not say how long it is.
std::optional<std::string> body_of(const HttpRequest& request, const httplib::ContentReader& reader) {
  std::string body;
  const auto take = [&](const char* data, size_t size) {
    return body.append(data, size).size() <= HttpServer::kMostBodyBytes;
  };
  const auto any_part = [](const auto& /*part*/) { return true; };
  const bool whole = request.is_multipart_form_data() ? reader(any_part, take) : reader(take);
  return whole ? std::optional(body) : std::nullopt;
}

/// Only a POST's body is counted as it arrives. The library would read any other whole, however far it unpacks.
httplib::Server::HandlerResponse refuse_other_bodies(const HttpRequest& request, HttpResponse& response) {
  const bool is_plain = !request.has_header("Transfer-Encoding") && !request.has_header("Content-Encoding");
  const bool is_served = request.method == "GET" || request.method == "HEAD" || request.method == "DELETE";
  if (request.method == "POST" || (is_served && is_plain)) return httplib::Server::HandlerResponse::Unhandled;
  response.set_header("Connection", "close");
  send(response, error_reply(is_served ? 400 : 405, "only a POST may have a body"));
  return httplib::Server::HandlerResponse::Handled;
}

/// MCP's streamable HTTP. Nothing is kept of a session: its name only keeps clients' request numbers apart.
Reply mcp_reply(const McpTools& tools, const HttpRequest& request, HttpResponse& response, const std::string& body) {
  constexpr const char* kHeader = "Mcp-Session-Id";
  const std::string session = request.has_header(kHeader) ? request.get_header_value(kHeader) : new_id();
  if (!request.has_header(kHeader)) response.set_header(kHeader, session);
  const std::string answer = tools.answer(body, session);
  return {answer.empty() ? 202 : 200, answer};
}

}  // namespace

bool is_loopback(const std::string& host) {
  in_addr address{};
  return host == "localhost" || host == "::1" ||
         (inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
}

HttpServer::HttpServer(const std::string& host, int port, std::string token)
    : server_(std::make_unique<httplib::Server>()), token_(std::move(token)) {
  const auto listening = std::make_shared<int>(-1);
  // The library's own option, SO_REUSEPORT, would let two servers share a port without a word.
  server_->set_socket_options([listening](int socket) {
    const int on = 1;
    setsockopt(*listening = socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server_->set_tcp_nodelay(true).set_payload_max_length(kMostBodyBytes).set_keep_alive_max_count(1000);
  server_->set_keep_alive_timeout(2);
  port_ = port == 0 ? server_->bind_to_any_port(host) : (server_->bind_to_port(host, port) ? port : -1);
  if (port_ < 0) throw UserError(fmt::format("cannot listen on {} port {}: is it in use?", host, port));
  listen(*listening, kBacklog);  // the library's is 5, and a dropped connection tries again only after a second
}

HttpServer::~HttpServer() { stop(); }

void HttpServer::start(Service& service, const McpTools& tools, std::optional<double> wait_s) {
  const auto route = [this](const std::function<Reply(const HttpRequest&)>& reply) {
    return [this, reply](const HttpRequest& request, HttpResponse& response) {
      answer(request, response, token_, [&] { return reply(request); });
    };
  };
  const auto with_body =
      [this](const std::function<Reply(const HttpRequest&, HttpResponse&, const std::string&)>& reply) {
        return [=, this](const HttpRequest& request, HttpResponse& response, const httplib::ContentReader& reader) {
          const std::optional<std::string> body = body_of(request, reader);
          if (!body) response.set_header("Connection", "close");
          answer(request, response, token_, [&] {
            if (!body)
              return error_reply(413, fmt::format("the body must be whole, and {} bytes at most", kMostBodyBytes));
            return reply(request, response, *body);
          });
        };
      };
  const auto post = [&](double usual_wait_s, const std::function<Reply(const std::string&, double)>& reply) {
    return with_body([=](const HttpRequest& request, HttpResponse& /*response*/, const std::string& body) {
      return reply(body, wait_of(request, usual_wait_s));
    });
  };
  const auto no_stream = route([](const HttpRequest& /*request*/) { return error_reply(405, "/mcp takes only POST"); });
  const auto submit = [&](Dialect dialect, double usual_wait_s) {
    return post(usual_wait_s, std::bind_front(&Service::submit, &service, dialect));
  };
  const auto look_up = [&](Dialect dialect, bool needs_result) {
    return route([=, &service](const HttpRequest& request) {
      return service.look_up(dialect, request.matches[1], wait_of(request, 0), needs_result);
    });
  };
  const auto cancel = [&](Dialect dialect) {
    return route([=, &service](const HttpRequest& request) { return service.cancel(dialect, request.matches[1]); });
  };
  server_->set_pre_routing_handler(refuse_other_bodies);
  server_->Get("/health", route([&service](const HttpRequest& /*request*/) { return service.health(); }))
      .Get("/metrics", route([&service](const HttpRequest& /*request*/) { return service.metrics(); }))
      .Post("/evaluate", submit(Dialect::kernelgym, wait_s.value_or(kMostWaitS)))
      .Post("/evaluate/batch", post(kMostWaitS, std::bind_front(&Service::submit_batch, &service)))
      .Post("/workflow/submit", submit(Dialect::workflow, kMostWaitS))
      .Get("/workflow/results/(.+)", look_up(Dialect::workflow, true))
      .Get("/queue/status", route([&service](const HttpRequest& /*request*/) { return service.queue_status(); }))
      .Get("/workers/status", route([&service](const HttpRequest& /*request*/) { return service.workers_status(); }))
      .Get("/status/(.+)", look_up(Dialect::kernelgym, false))
      .Get("/results/(.+)", look_up(Dialect::kernelgym, true))
      .Delete("/tasks/(.+)", cancel(Dialect::kernelgym))
      .Post("/v1/jobs", submit(Dialect::v1, wait_s.value_or(0)))
      .Get("/v1/jobs/(.+)", look_up(Dialect::v1, false))
      .Delete("/v1/jobs/(.+)", cancel(Dialect::v1))
      .Post("/mcp", with_body(std::bind_front(mcp_reply, std::cref(tools))))
      .Get("/mcp", no_stream)
      .Delete("/mcp", no_stream)
      .Post(R"([\s\S]*)",
            post(0, [](const auto&... /*ignored*/) { return error_reply(404, "there is no such route"); }));
  // The library counts as running before it has started its threads, and the first requests would wait for them all.
  server_->new_task_queue = [pool = new httplib::ThreadPool(kConnections)] { return pool; };  // it takes ownership
  listener_ = std::thread([this] { server_->listen_after_bind(); });
  // Until then `stop` would do nothing.
  while (!server_->is_running()) std::this_thread::yield();
}

void HttpServer::stop() {
  if (!listener_.joinable()) return;
  server_->stop();
  listener_.join();
}

}  // namespace kw
