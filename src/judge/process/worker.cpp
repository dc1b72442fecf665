#include "judge/process/worker.h"

#include <fmt/core.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "judge/process/clock.h"
#include "judge/process/worker_process.h"

namespace kw {
namespace {

using nlohmann::json;
using Kind = WorkerFailure::Kind;

constexpr int64_t context_bytes = int64_t{768} << 20;
constexpr size_t max_reply_bytes = size_t{64} << 20;
constexpr int64_t max_output_bytes = int64_t{64} << 20;
constexpr size_t kept_output_bytes = 8192;
constexpr int max_reply_depth = 64;
constexpr int cleanup_ms = 30'000;

bool readable_within(const Descriptor& descriptor, int milliseconds) {
  pollfd entry{descriptor.get(), POLLIN};
  return TEMP_FAILURE_RETRY(poll(&entry, 1, milliseconds)) > 0;
}

/// The parser's own callback could count the depth too, but takes quadratic time on an array of objects.
json parse_reply(const std::string& line) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < line.size() && depth <= max_reply_depth; ++at) {
    const char c = line[at];
    if (c == '"') in_string = !in_string;
    if (c == '\\') ++at;
    if (!in_string) depth += c == '[' || c == '{' ? 1 : c == ']' || c == '}' ? -1 : 0;
  }
  return depth > max_reply_depth ? json() : json::parse(line, nullptr, false);
}

}  // namespace

Worker::Process::Process(Descriptor channel_end, Descriptor output_end, Descriptor warden_end, GpuGate& gpu_gate,
                         bool uses_gpu)
    : channel(std::move(channel_end)),
      output(std::move(output_end)),
      warden(std::move(warden_end)),
      gate(gpu_gate),
      charged_bytes(uses_gpu ? context_bytes : 0) {
  std::string line;
  while (line.find('\n') == std::string::npos) {
    if (!receive_some(warden, line, incoming))
      throw UserError("Python's worker server has stopped: see its error above");
  }
  said_by_warden = line.substr(line.find('\n') + 1);
  const json hello = json::parse(line.substr(0, line.find('\n')));
  if (hello.contains("error")) throw UserError("cannot start a worker: " + hello["error"].get<std::string>());
  group = hello.at("pid");
  scratch = hello.at("scratch");
  gate.add_capacity(-charged_bytes);
}

Worker::Process::~Process() { end(); }

std::string Worker::Process::end() {
  if (!warden) return said_by_warden;
  shutdown(warden.get(), SHUT_WR);
  while (readable_within(warden, cleanup_ms) && receive_some(warden, said_by_warden, incoming)) {
  }
  for (int i = 0; i < 16 && output && readable_within(output, 0); ++i) read_output();
  warden = {};
  channel = {};
  gate.add_capacity(charged_bytes);
  return said_by_warden;
}

void Worker::Process::fail(Kind kind, const std::string& message, bool kept_gpu) {
  end();
  WorkerFailure failure(kind, message);
  failure.detail = log;
  failure.kept_gpu = kept_gpu;
  throw std::move(failure);
}

void Worker::Process::read_output() {
  std::array<char, 65536> buffer;
  const long count = TEMP_FAILURE_RETRY(read(output.get(), buffer.data(), buffer.size()));
  if (count <= 0) {
    output = {};
    return;
  }
  output_bytes += count;
  log.append(buffer.data(), count);
  if (log.size() > kept_output_bytes) log.erase(0, log.size() - kept_output_bytes);
}

std::optional<std::string> Worker::Process::exchange(double deadline) {
  size_t searched = 0;
  while (steady_seconds() < deadline) {
    if (stop.stop_requested()) {
      end();
      throw Cancelled{};
    }
    if (const size_t newline = unread.find('\n', searched); newline != std::string::npos) {
      std::string line = unread.substr(0, newline);
      unread.erase(0, newline + 1);
      return line;
    }
    searched = unread.size();
    const auto wanted = static_cast<short>(POLLIN | (unsent.empty() ? 0 : POLLOUT));
    std::array<pollfd, 3> ends{{{channel.get(), wanted}, {output.get(), POLLIN}, {warden.get(), POLLIN}}};
    if (poll(ends.data(), ends.size(), 50) <= 0) continue;
    if (ends[1].revents != 0) read_output();
    if ((ends[0].revents & POLLOUT) != 0) {
      const int attached = outgoing.get();
      if (const long sent = send_some(channel, unsent, {&attached, outgoing ? 1U : 0U}, MSG_DONTWAIT); sent > 0) {
        unsent.erase(0, sent);
        outgoing = {};
      }
    }
    const bool has_input = (ends[0].revents & ~POLLOUT) != 0;
    if (has_input ? !receive_some(channel, unread, incoming) : ends[2].revents != 0) {
      readable_within(warden, 2000);
      const std::string how = end();
      fail(Kind::crash, "the process " + (how.empty() ? "closed its channel" : how));
    }
    if (output_bytes > max_output_bytes) fail(Kind::crash, "the process printed more than 64 MiB");
    if (unread.size() > max_reply_bytes) fail(Kind::crash, "the process sent a reply of more than 64 MiB");
  }
  return std::nullopt;
}

void Worker::Process::signal(int number) const {
  // The warden keeps the group's leader unreaped until `end`, so the number cannot name anyone else.
  if (warden) kill(-group, number);
}

Worker::Worker(std::unique_ptr<Process> process) : process_(std::move(process)) {}
Worker::Worker(Worker&&) noexcept = default;
Worker& Worker::operator=(Worker&&) noexcept = default;
Worker::~Worker() = default;

json Worker::call(std::string_view handler, const json& arguments, double timeout_s, GpuGate::Lease* lease) {
  Process& process = *process_;
  if (!alive()) process.fail(Kind::crash, "the process has ended");
  const json request = {{"handler", handler}, {"arguments", arguments}, {"leased", lease != nullptr}};
  process.unsent += request.dump(-1, ' ', false, json::error_handler_t::replace) + '\n';

  const double busy_limit = process.busy_s + timeout_s;
  bool holding = lease != nullptr;
  while (true) {
    const double left_s = busy_limit - process.busy_s;
    const bool impatient = holding && lease->patience_s() < left_s;
    const double start = steady_seconds();
    const auto line = process.exchange(start + (impatient ? lease->patience_s() : left_s));
    process.busy_s += steady_seconds() - start;
    if (!line && impatient)
      process.fail(Kind::timeout, fmt::format("kept the GPU for {:.0f} s", lease->patience_s()), /*kept_gpu=*/true);
    if (!line) process.fail(Kind::timeout, fmt::format("no answer within {:.3g} s", timeout_s));

    json reply = parse_reply(*line);
    if (lease == nullptr && reply == "progress") {  // under a lease it would renew the patience
      process.busy_s_at_progress = process.busy_s;
      continue;
    }
    if (lease != nullptr && reply == (holding ? "suspend" : "resume")) {
      holding = !holding;
      holding ? lease->resume() : lease->suspend();
      if (holding) process.unsent += "null\n";
      continue;
    }
    if (lease != nullptr) lease->resume();
    try {
      if (reply.contains("error")) throw failure_from(reply["error"]);
      return std::move(reply.at("result"));
    } catch (const json::exception&) {
      process.fail(Kind::crash, "the process sent a malformed reply");
    }
  }
}

void Worker::pin_to(int core) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  if (alive()) sched_setaffinity(process_->group, sizeof cores, &cores);
}

void Worker::unpin() {
  cpu_set_t cores;
  if (alive() && sched_getaffinity(0, sizeof cores, &cores) == 0)
    sched_setaffinity(process_->group, sizeof cores, &cores);
}

void Worker::reset_accounts() {
  process_->busy_s = 0;
  process_->busy_s_at_progress.reset();
  process_->output_bytes = 0;
  process_->log.clear();
}

bool Worker::progressed_within(double seconds) const {
  return process_->busy_s_at_progress && process_->busy_s - *process_->busy_s_at_progress < seconds;
}

void Worker::end() { process_->end(); }
void Worker::cancel_on(std::stop_token stop) { process_->stop = std::move(stop); }
void Worker::pass_descriptor_to(Worker& other) { other.process_->outgoing = std::move(process_->incoming); }
void Worker::freeze() { process_->signal(SIGSTOP); }
void Worker::thaw() { process_->signal(SIGCONT); }
bool Worker::alive() const { return static_cast<bool>(process_->warden); }
const std::string& Worker::scratch() const { return process_->scratch; }
double Worker::busy_s() const { return process_->busy_s; }
std::string Worker::log() const { return process_->log; }

}  // namespace kw
