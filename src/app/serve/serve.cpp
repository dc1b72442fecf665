#include <fmt/core.h>

#include <csignal>
#include <future>
#include <iostream>
#include <thread>

#include "app/cli/commands.h"
#include "app/output.h"
#include "app/serve/http_server.h"
#include "app/session/session.h"
#include "base/error.h"
#include "base/files.h"
#include "base/plural.h"
#include "base/wall_clock.h"
#include "search/ascend_chip.h"

namespace kw {

namespace {

using namespace std::chrono_literals;

constexpr const char* kTokenVariable = "KERNELWRIGHT_TOKEN";

std::atomic<bool> told_to_stop = false;

/// A second signal ends the process at once, which loses nothing either.
void drain_on_signals() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { told_to_stop = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
}

void wait_for_the_end(Service& service, JobQueue& queue, int keep_days) {
  constexpr double kTidyingS = 3600;
  for (WallClock since_tidying; !told_to_stop && !service.draining(); std::this_thread::sleep_for(50ms)) {
    if (since_tidying.seconds() < kTidyingS) continue;
    since_tidying = {};
    try {
      queue.forget_older_than(keep_days);
    } catch (const UserError& error) {
      print_progress(fmt::format("warning: old results were not removed: {}", error.what()));
    }
  }
}

bool is_timed(const Settings& settings, Session& session) {
  return !session.machine().at(is_for_ascend(settings) ? "npu" : "gpu").is_null();
}

Request default_request(const Settings& settings, Session& session) {
  const bool is_ascend = is_for_ascend(settings);
  const bool timed = is_timed(settings, session);
  Request defaults = settings.request;
  if (is_ascend) {
    const Machine found{.npu = timed ? session.machine().value("npu", "") : ""};
    defaults.options.chip = settled_chip(defaults.options.chip.empty() ? Target::Ascend : defaults.options.target,
                                         defaults.options.chip, found);
    defaults.options.target = Target::Ascend;
  }
  if (!timed) {
    if (defaults.options.chip.empty()) defaults.options.chip = "h100";
    print_progress(
        fmt::format("there is no {}, so nothing is timed: rewards are for correctness within the {}'s limits",
                    is_ascend ? "NPU" : "GPU", defaults.options.chip));
  }
  return defaults;
}

/// The service, with the threads that judge its jobs until it drains.
struct Judges {
  Judges(const Settings& settings, JobQueue& queue)
      : session(settings, Session::Reach::every_gpu),
        timed(is_timed(settings, session)),
        service(queue, session, settings.serve, default_request(settings, session), timed) {
    const int each = jobs_per_station(settings);
    for (int i = 0; i < each * session.stations(); ++i) threads.emplace_back([this] { service.work(); });
  }
  ~Judges() { service.drain(); }

  /// Waits for the jobs that are running.
  void finish() {
    service.drain();
    threads.clear();
  }

  int exit_status() const {
    if (const std::string cause = service.breakdown(); !cause.empty()) throw std::runtime_error(cause);
    return kExitPass;
  }

  Session session;
  bool timed;
  Service service;
  std::vector<std::jthread> threads;
};

}  // namespace

int run_serve(const Settings& settings) {
  const ServeSettings& serve = settings.serve;
  const std::string token = environment_variable(kTokenVariable);
  if (!is_loopback(serve.host) && token.empty() && !serve.no_token) {
    throw UserError(fmt::format(
        "whoever can reach {} could run code here: set {}, or pass --no-token if the clients cannot send one and the "
        "network is private",
        serve.host, kTokenVariable));
  }
  HttpServer http(serve.host, serve.port, serve.no_token ? "" : token);
  JobQueue queue(
      serve.queue_path.empty() ? fmt::format("{}/queue-{}.sqlite", state_folder(), http.port()) : serve.queue_path,
      serve.capacity);
  queue.forget_older_than(serve.keep_days);
  const int64_t pending = queue.pending();
  Judges judges(settings, queue);
  Service& service = judges.service;
  const McpTools tools([&]() -> Service& { return service; }, serve);

  drain_on_signals();
  http.start(service, tools, serve.wait_s);
  const size_t jobs = judges.threads.size();
  const std::string url =
      fmt::format(fmt::runtime(serve.host.find(':') == std::string::npos ? "http://{}:{}" : "http://[{}]:{}"),
                  serve.host, http.port());
  settings.json ? print_json({{"url", url}, {"timed", judges.timed}, {"jobs", jobs}, {"pending", pending}})
                : print(fmt::format("Serving on {}, {} at a time, with {} waiting.\n", url, jobs, pending));
  wait_for_the_end(service, queue, serve.keep_days);
  print_progress(fmt::format("finishing {}; the queue keeps {}", counted(queue.processing(), "job"), queue.pending()));
  judges.finish();
  std::this_thread::sleep_for(1500ms);  // for clients that poll each second to fetch the last results
  http.stop();
  return judges.exit_status();
}

int run_mcp(const Settings& settings) {
  constexpr int64_t kMostWaiting = 1000;
  JobQueue queue("", kMostWaiting);
  // A client gives the handshake a few seconds, and the workers may take longer to start.
  const auto judges = std::async(std::launch::async, [&] { return std::make_unique<Judges>(settings, queue); }).share();
  const McpTools tools([&]() -> Service& { return judges.get()->service; }, settings.serve);
  std::vector<std::future<void>> calls;
  for (std::string line; std::getline(std::cin, line);) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    std::erase_if(calls, [](const auto& call) { return call.wait_for(0s) == std::future_status::ready; });
    calls.push_back(std::async(std::launch::async, [&tools, line] {
      if (const std::string answer = tools.answer(line, "stdio"); !answer.empty()) print(answer + "\n");
    }));
  }
  calls.clear();
  judges.get()->finish();
  return judges.get()->exit_status();
}

}  // namespace kw
