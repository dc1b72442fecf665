#include "worker/sandbox.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/sockios.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <system_error>

namespace kw {
namespace {

void check(long result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
}

// Landlock's interface, which the headers of the oldest supported systems lack. The calls have these numbers on every
// architecture.
constexpr long create_ruleset_call = 444;
constexpr long add_rule_call = 445;
constexpr long restrict_self_call = 446;
constexpr unsigned version_flag = 1;
constexpr int path_beneath_rule = 1;

struct [[gnu::packed]] PathBeneath {
  uint64_t rights;
  int32_t folder;
};

// Rights of its versions 1, 2 and 3.
constexpr uint64_t execute_right = uint64_t{1} << 0;
constexpr uint64_t write_file_right = uint64_t{1} << 1;
constexpr uint64_t read_file_right = uint64_t{1} << 2;
constexpr uint64_t read_folder_right = uint64_t{1} << 3;
constexpr uint64_t first_rights = (uint64_t{1} << 13) - 1;
constexpr uint64_t refer_right = uint64_t{1} << 13;
constexpr uint64_t truncate_right = uint64_t{1} << 14;
constexpr uint64_t read_rights = execute_right | read_file_right | read_folder_right;
constexpr uint64_t file_rights = execute_right | read_file_right | write_file_right | truncate_right;

void allow(int ruleset, const std::string& path, uint64_t rights) {
  const int opened = open(path.c_str(), O_PATH | O_CLOEXEC);
  if (opened < 0) return;
  struct stat status {};
  check(fstat(opened, &status), "fstat");
  const PathBeneath rule{S_ISDIR(status.st_mode) ? rights : rights & file_rights, opened};
  check(syscall(add_rule_call, ruleset, path_beneath_rule, &rule, 0), "landlock_add_rule");
  // The kernel forgets a /proc inode that nobody holds, and its rule with it.
  if (!path.starts_with("/proc/")) close(opened);
}

void restrict_files(const std::vector<std::string>& readable, const std::vector<std::string>& writable,
                    std::vector<std::string>& gaps) {
  const long version = syscall(create_ruleset_call, nullptr, 0, version_flag);
  if (version < 1) {
    gaps.emplace_back(
        "this kernel has no Landlock: workers can read and write the user's files, and reach other processes through "
        "/proc");
    return;
  }
  if (version < 3)
    gaps.emplace_back("this kernel's Landlock (before Linux 6.2) lets workers empty files that they can read");
  const uint64_t all = first_rights | (version >= 2 ? refer_right : 0) | (version >= 3 ? truncate_right : 0);
  const auto ruleset = static_cast<int>(syscall(create_ruleset_call, &all, sizeof all, 0));
  check(ruleset, "landlock_create_ruleset");
  for (const std::string& path : readable) allow(ruleset, path, read_rights);
  for (const std::string& path : writable) allow(ruleset, path, all);
  check(syscall(restrict_self_call, ruleset, 0), "landlock_restrict_self");
  close(ruleset);
}

constexpr std::array refused_calls = {
    // The network, and other processes' sockets.
    "connect", "io_uring_setup",
    // Other processes. A timer could send SIGCONT to a worker that the supervisor has stopped.
    "ptrace", "process_vm_readv", "process_vm_writev", "process_madvise", "pidfd_getfd", "pidfd_send_signal", "tkill",
    "rt_sigqueueinfo", "rt_tgsigqueueinfo", "timer_create", "setpriority", "ioprio_set", "migrate_pages",
    // What outlives a process.
    "shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl", "msgget", "msgsnd", "msgrcv", "msgctl",
    "mq_open", "mq_unlink", "add_key", "request_key", "keyctl",
    // What Landlock does not cover.
    "truncate", "chown", "fchown", "lchown", "fchownat", "setxattr", "lsetxattr", "fsetxattr", "removexattr",
    "lremovexattr", "fremovexattr", "open_by_handle_at",
    // Kernel interfaces that no candidate needs.
    "unshare", "setns", "mount", "bpf", "perf_event_open", "userfaultfd", "syslog"};

// Build tools call these and stop if they fail, so they succeed and do nothing. Nobody leaves the process group.
constexpr std::array ignored_calls = {"setsid", "setpgid", "chmod",     "fchmod",   "fchmodat",
                                      "utime",  "utimes",  "futimesat", "utimensat"};

// fchmodat2, setxattrat, removexattrat and file_setattr, which older libseccomps cannot name.
constexpr std::array recent_calls = {452, 463, 466, 469};

bool restrict_calls() {
  const std::unique_ptr<void, decltype(&seccomp_release)> filter(seccomp_init(SCMP_ACT_ALLOW), seccomp_release);
  const auto answer = [&](int error, int call, std::initializer_list<scmp_arg_cmp> conditions = {}) {
    errno = -seccomp_rule_add_array(filter.get(), SCMP_ACT_ERRNO(error), call, conditions.size(), conditions.begin());
    check(-errno, "seccomp_rule_add");
  };
  const auto is = [](unsigned argument, uint64_t value, uint64_t mask = 0xFFFFFFFF) {
    return scmp_arg_cmp{argument, SCMP_CMP_MASKED_EQ, mask, value};
  };
  const auto first_is_not = [](uint64_t value) { return scmp_arg_cmp{0, SCMP_CMP_NE, value, 0}; };

  for (const char* name : refused_calls) answer(EPERM, seccomp_syscall_resolve_name(name));
  for (const char* name : ignored_calls) answer(0, seccomp_syscall_resolve_name(name));
  for (const int call : recent_calls) answer(ENOSYS, call);
  // CUDA's driver needs a Unix socket to listen on. Datagrams could be sent to an address without `connect`.
  answer(EPERM, SCMP_SYS(socket), {first_is_not(AF_UNIX)});
  for (const int call : {SCMP_SYS(socket), SCMP_SYS(socketpair)}) {
    for (const int type : {SOCK_DGRAM, SOCK_RAW}) answer(EPERM, call, {is(1, type, 0xF)});
  }
  for (const int call : {SCMP_SYS(kill), SCMP_SYS(tgkill)}) answer(EPERM, call, {first_is_not(getpid())});
  for (const int call : {SCMP_SYS(prlimit64), SCMP_SYS(sched_setaffinity), SCMP_SYS(sched_setscheduler),
                         SCMP_SYS(sched_setparam), SCMP_SYS(sched_setattr)}) {
    answer(EPERM, call, {first_is_not(0)});
  }
  for (const int command : {F_SETOWN, F_SETOWN_EX}) answer(EPERM, SCMP_SYS(fcntl), {is(1, command)});
  for (const int command : {FIOSETOWN, SIOCSPGRP, TIOCSTI}) answer(EPERM, SCMP_SYS(ioctl), {is(1, command)});
  // A filter cannot see clone3's flags; the C library falls back to clone.
  answer(ENOSYS, SCMP_SYS(clone3));
  for (const int flag : {CLONE_NEWUSER, CLONE_PARENT}) answer(EPERM, SCMP_SYS(clone), {is(0, flag, flag)});
  return seccomp_load(filter.get()) == 0;
}

void limit(int resource, rlim_t most) {
  rlimit limits{};
  check(getrlimit(resource, &limits), "getrlimit");
  limits.rlim_cur = limits.rlim_max = std::min(most, limits.rlim_max);
  check(setrlimit(resource, &limits), "setrlimit");
}

void drop_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none{};
  check(syscall(SYS_capset, &header, none.data()), "capset");
}

}  // namespace

std::vector<std::string> enter_sandbox(const std::vector<std::string>& readable,
                                       const std::vector<std::string>& writable) {
  limit(RLIMIT_CORE, 0);
  limit(RLIMIT_FSIZE, rlim_t{2} << 30);
  limit(RLIMIT_NOFILE, 4096);
  check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  std::vector<std::string> gaps;
  restrict_files(readable, writable, gaps);
  drop_capabilities();
  if (!restrict_calls())
    gaps.emplace_back("this kernel has no seccomp: workers can use the network and signal other processes");
  if (access("/proc/thread-self/children", R_OK) != 0) {
    gaps.emplace_back("this kernel does not list a process's children: the limits on memory and processes miss them");
  }
  return gaps;
}

}  // namespace kw
