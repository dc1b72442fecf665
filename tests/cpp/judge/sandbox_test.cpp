#include <gmock/gmock.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "judge/process/descriptor.h"
#include "server.h"

namespace kw {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::Not;

std::string failure_of(Worker& worker, const char* handler, const json& arguments = {}, double timeout_s = 20) {
  try {
    worker.call(handler, arguments, timeout_s);
  } catch (const WorkerFailure& failure) {
    return failure.what();
  }
  return "it worked";
}

class Sandbox : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto& gaps = test_server().machine().sandbox_gaps; !gaps.empty()) GTEST_SKIP() << gaps.front();
    write_file(path, "secret");
  }
  void TearDown() override { unlink(path.c_str()); }

  Worker worker = test_server().spawn({.module = "misbehaving"});
  std::string path = testing::TempDir() + "kernelwright-test-" + std::to_string(getpid());
};

TEST_F(Sandbox, LargeMessagesTravelBothWays) {
  const std::string text = std::string(3'000'000, 'a') + "é\n";
  EXPECT_EQ(worker.call("echo", {{"value", text}}, 20), text);
}

TEST_F(Sandbox, FilesOutsideTheScratchFolderAreOutOfReach) {
  EXPECT_THAT(failure_of(worker, "read", {{"path", path}}), HasSubstr("PermissionError"));
  EXPECT_THAT(failure_of(worker, "write", {{"path", path}}), HasSubstr("PermissionError"));
  worker.call("chmod", {{"path", path}}, 20);
  struct stat status {};
  ASSERT_EQ(stat(path.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & S_IXOTH, 0U);
  EXPECT_EQ(read_file(path), "secret");
  EXPECT_EQ(worker.call("write", {{"path", "mine"}}, 20), 7);
  EXPECT_EQ(test_server().spawn({.module = "misbehaving", .readable = {path}}).call("read", {{"path", path}}, 20),
            "secret");
}

TEST_F(Sandbox, SecretsInTheEnvironmentStayBehind) {
  EXPECT_THAT(worker.call("environment", {}, 20).get<std::string>(),
              AllOf(HasSubstr("PATH"), Not(HasSubstr("swordfish"))));
}

TEST_F(Sandbox, NoSocketConnects) {
  const Descriptor tcp(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof loopback;
  ASSERT_EQ(bind(tcp.get(), reinterpret_cast<sockaddr*>(&loopback), size), 0);
  ASSERT_EQ(getsockname(tcp.get(), reinterpret_cast<sockaddr*>(&loopback), &size), 0);
  ASSERT_EQ(listen(tcp.get(), 1), 0);
  EXPECT_THAT(failure_of(worker, "connect", {{"port", ntohs(loopback.sin_port)}}), HasSubstr("PermissionError"));

  const Descriptor local(socket(AF_UNIX, SOCK_STREAM, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  unlink(path.c_str());
  ASSERT_EQ(bind(local.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(listen(local.get(), 1), 0);
  EXPECT_THAT(failure_of(worker, "connect_unix", {{"path", path}}), HasSubstr("PermissionError"));
}

TEST_F(Sandbox, OtherProcessesAreOutOfReach) {
  Worker other = test_server().spawn({.module = "misbehaving"});
  const int bystander = other.call("leave_daemon", {}, 20);
  EXPECT_THAT(failure_of(worker, "send_signal", {{"pid", bystander}}), HasSubstr("PermissionError"));
  EXPECT_THAT(failure_of(worker, "read_memory", {{"pid", bystander}}), HasSubstr("PermissionError"));
  const std::string command_line = "/proc/" + std::to_string(bystander) + "/cmdline";
  EXPECT_THAT(failure_of(worker, "read", {{"path", command_line}}), HasSubstr("PermissionError"));
  EXPECT_EQ(kill(bystander, 0), 0);
}

TEST_F(Sandbox, NothingIsLeftBehind) {
  const int daemon = worker.call("leave_daemon", {}, 20);
  const std::string scratch = worker.scratch();
  EXPECT_THAT(failure_of(worker, "hang", {}, 0.2), HasSubstr("no answer within 0.2 s"));
  EXPECT_FALSE(worker.alive());
  EXPECT_EQ(kill(daemon, 0), -1);
  EXPECT_EQ(access(scratch.c_str(), F_OK), -1);
}

TEST_F(Sandbox, CrashesAndFloodsEndTheWorker) {
  for (const auto& [handler, cause] :
       std::vector<std::pair<const char*, const char*>>{{"segfault", "signal 11"},
                                                        {"start_processes", "more than 64 processes"},
                                                        {"print_a_lot", "printed more than"},
                                                        {"garble", "malformed"}}) {
    Worker fresh = test_server().spawn({.module = "misbehaving"});
    EXPECT_THAT(failure_of(fresh, handler), HasSubstr(cause));
    EXPECT_FALSE(fresh.alive());
  }
}

TEST_F(Sandbox, MemoryIsLimited) {
  Worker small = test_server().spawn({.module = "misbehaving", .memory_bytes = int64_t{1} << 30});
  EXPECT_THAT(failure_of(small, "hoard_memory"), HasSubstr("more than 1024 MiB"));
}

TEST_F(Sandbox, OnlyCompilersMayOutlastALeasesPatience) {
  GpuGate::Lease lease(test_server().gpu(), GpuUse::exclusive, 1.0);
  EXPECT_EQ(worker.call("compile_for", {{"seconds", 1.2}}, 20, &lease), json());
  EXPECT_THAT([&] { worker.call("hang", {}, 20, &lease); },
              testing::ThrowsMessage<WorkerFailure>(HasSubstr("kept the GPU")));
}

}  // namespace
}  // namespace kw
