#include "worker/warden.h"

#include <dirent.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

namespace kw {
namespace {

constexpr size_t max_processes = 64;
constexpr int max_threads = 1024;
constexpr int interval_ms = 50;

struct Census {
  std::vector<int> processes;
  int threads = 0;
  int64_t resident_bytes = 0;
};

void add_children(int parent, Census& census) {
  const auto close_folder = [](DIR* folder) { closedir(folder); };
  const std::unique_ptr<DIR, decltype(close_folder)> threads(opendir(fmt::format("/proc/{}/task", parent).c_str()));
  while (const dirent* thread = threads ? readdir(threads.get()) : nullptr) {
    if (thread->d_name[0] == '.') continue;
    ++census.threads;
    std::ifstream children(fmt::format("/proc/{}/task/{}/children", parent, thread->d_name));
    for (int child = 0; children >> child;) census.processes.push_back(child);
  }
}

Census count_descendants(int worker) {
  Census census;
  add_children(getpid(), census);
  if (census.processes.empty()) census.processes.push_back(worker);
  for (size_t i = 0; i < census.processes.size() && census.processes.size() <= max_processes; ++i) {
    const int process = census.processes[i];
    if (process != worker && waitpid(process, nullptr, WNOHANG) == process) continue;
    int64_t mapped_pages = 0;
    int64_t resident_pages = 0;
    std::ifstream(fmt::format("/proc/{}/statm", process)) >> mapped_pages >> resident_pages;
    census.resident_bytes += resident_pages * sysconf(_SC_PAGE_SIZE);
    add_children(process, census);
  }
  return census;
}

/// Empty while all is well.
std::string reason_to_end(int worker, int64_t memory_bytes) {
  siginfo_t ending{};
  if (waitid(P_PID, worker, &ending, WEXITED | WNOHANG | WNOWAIT) == 0 && ending.si_pid != 0) {
    if (ending.si_code == CLD_EXITED) return fmt::format("exited with status {}", ending.si_status);
    return fmt::format("was killed by signal {} ({})", ending.si_status, strsignal(ending.si_status));
  }
  const Census census = count_descendants(worker);
  if (census.processes.size() > max_processes) return fmt::format("started more than {} processes", max_processes);
  if (census.threads > max_threads) return fmt::format("started more than {} threads", max_threads);
  if (census.resident_bytes > memory_bytes) return fmt::format("used more than {} MiB of memory", memory_bytes >> 20);
  return {};
}

bool has_let_go(int supervisor, int wait_ms) {
  pollfd entry{supervisor, POLLIN};
  return TEMP_FAILURE_RETRY(poll(&entry, 1, wait_ms)) != 0;
}

}  // namespace

void adopt_orphans() { prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); }

void watch_worker(int worker, int supervisor, int64_t memory_bytes) {
  std::string reason;
  while (reason.empty() && !has_let_go(supervisor, interval_ms)) reason = reason_to_end(worker, memory_bytes);
  kill(-worker, SIGKILL);
  send(supervisor, reason.data(), reason.size(), MSG_NOSIGNAL);
  has_let_go(supervisor, -1);
  do {
    // A profiler's target is outside the group, and comes to this process as an orphan.
    Census left;
    add_children(getpid(), left);
    for (const int process : left.processes) {
      kill(-process, SIGKILL);
      kill(process, SIGKILL);
    }
  } while (waitpid(-1, nullptr, 0) > 0 || errno == EINTR);
}

}  // namespace kw
