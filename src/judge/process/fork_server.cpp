#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/error.h"
#include "judge/process/gpu_locks.h"
#include "judge/process/releases.h"
#include "judge/process/worker_process.h"

namespace kw {
namespace {

using nlohmann::json;

constexpr int control_descriptor = 3;

/// Workers see only these variables of ours, so no secret reaches them.
constexpr std::array inherited = {"PATH",
                                  "PYTHONPATH",
                                  "PYTHONHOME",
                                  "PYTHONUSERBASE",
                                  "LD_LIBRARY_PATH",
                                  "HOME",
                                  "TMPDIR",
                                  "XLA_FLAGS",
                                  "CC",
                                  "CXX",
                                  "CUDA_HOME",
                                  "CUDA_DEVICE_ORDER",
                                  "CUDA_VISIBLE_DEVICES",
                                  "TRITON_LIBCUDA_PATH",
                                  "TRITON_PTXAS_PATH",
                                  "TRITON_PTXAS_BLACKWELL_PATH",
                                  "KERNELWRIGHT_ASCEND_PYTHON",
                                  "ASCEND_HOME_PATH",
                                  "ASCEND_TOOLKIT_HOME",
                                  "ASCEND_OPP_PATH",
                                  "ASCEND_AICPU_PATH"};

std::vector<std::string> environment(const ForkServerConfig& config) {
  // Nothing may start threads or initialise CUDA before the fork. Left to choose, JAX would look for a TPU on the
  // network.
  std::vector<std::string> entries = {"OMP_NUM_THREADS=1",
                                      "OPENBLAS_NUM_THREADS=1",
                                      "PYTORCH_NVML_BASED_CUDA_CHECK=1",
                                      "TORCHINDUCTOR_COMPILE_THREADS=1",
                                      "PYTHONUTF8=1",
                                      "JAX_PLATFORMS=cpu"};
  const bool inherits_gpus = config.use_gpu && config.gpu.empty();
  if (!inherits_gpus) entries.push_back("CUDA_VISIBLE_DEVICES=" + (config.use_gpu ? config.gpu : ""));
  if (!config.npu.empty()) entries.push_back("ASCEND_RT_VISIBLE_DEVICES=" + config.npu);
  for (const std::string_view name : inherited) {
    const char* value = std::getenv(name.data());
    if (value != nullptr && (inherits_gpus || name != "CUDA_VISIBLE_DEVICES")) {
      entries.push_back(fmt::format("{}={}", name, value));
    }
  }
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

pid_t start_server(const ForkServerConfig& config, const Descriptor& control) {
  // It closes what it has inherited before it imports anything. posix_spawn can do that only from glibc 2.34.
  const std::string start = fmt::format(
      "import os; os.closerange({}, max(map(int, os.listdir('/proc/self/fd'))) + 1); "
      "import kernelwright.worker.server as server; server.main()",
      control_descriptor + 1);
  std::vector<std::string> arguments = {config.python, "-P", "-u", "-c", start};
  std::vector<std::string> variables = environment(config);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, control.get(), control_descriptor);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);  // Ctrl-C must not stop the wardens from cleaning up
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, config.python.c_str(), &actions, &attributes, pointers_to(arguments).data(),
                                 pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw UserError(fmt::format("cannot run {}: {}", config.python, std::strerror(error)));
  return pid;
}

/// From the probe's reply. Throws a UserError if the workers could not do their work there.
Machine machine_from(const json& found) {
  const json& gpu = found.at("gpu");
  const json& ascend = found.at("ascend");
  Machine machine{.gpu = gpu.value("name", ""),
                  .capability = gpu.value("capability", 0),
                  .memory_bytes = found.value("memory_bytes", int64_t{0}),
                  .l2_bytes = gpu.value("l2_bytes", int64_t{0}),
                  .memory_bytes_per_s = gpu.value("memory_bytes_per_s", 0.0),
                  .driver = found.at("driver"),
                  .python = found.at("python"),
                  .torch = found.at("torch"),
                  .triton = found.at("triton"),
                  .cuda = found.at("cuda"),
                  .sandbox_gaps = found.at("sandbox_gaps"),
                  .jax = found.at("jax"),
                  .jax_has_cuda = found.at("jax_has_cuda"),
                  .npu = ascend.value("npu", ""),
                  .triton_ascend = ascend.value("version", ""),
                  .has_ascend_compiler = ascend.value("has_compiler", false),
                  .ascend_failure = ascend.value("failure", ""),
                  .gpu_cores = gpu.value("cores", 0),
                  .shared_bytes_per_block = gpu.value("shared_bytes_per_block", int64_t{0})};
  check_releases(machine);
  if (const std::string failure = found.value("gpu_failure", ""); !failure.empty()) {
    throw UserError(fmt::format("CUDA does not start: {}. With --no-gpu, kernels are interpreted",
                                advice_on_driver(machine).value_or(failure)));
  }
  return machine;
}

}  // namespace

struct ForkServer::State {
  ForkServerConfig config;
  Descriptor control;
  pid_t pid = 0;
  GpuGate gate;
  std::mutex probing;
  std::optional<Machine> machine;

  std::string cache(std::string_view name) const {
    return config.cache_dir.empty() ? "" : fmt::format("{}/{}", config.cache_dir, name);
  }

  std::string kernel_cache_of(const std::string& task) const {
    return task.empty() ? "" : cache("kernels/" + digest(task));
  }
};

ForkServer::ForkServer(const ForkServerConfig& config) : state_(std::make_unique<State>()) {
  state_->config = config;
  auto [ours, theirs] = socket_pair(SOCK_SEQPACKET);
  state_->pid = start_server(config, theirs);
  state_->control = std::move(ours);
}

ForkServer::~ForkServer() {
  kill(state_->pid, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(state_->pid, nullptr, 0));
}

Worker ForkServer::fork(const WorkerSpec& spec, const std::string& kernel_cache) {
  auto [channel, their_channel] = socket_pair(SOCK_STREAM);
  auto [output, their_output] = pipe_ends();
  auto [warden, their_warden] = socket_pair(SOCK_STREAM);
  const int64_t half_of_memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE) / 2;
  const json request = {{"module", spec.module},
                        {"preloaded", spec.preloaded},
                        {"readable", spec.readable},
                        {"allowed", state_->config.readable},
                        {"writable", spec.writable},
                        {"confined", spec.confined},
                        {"uses_gpu", spec.uses_gpu},
                        {"kernel_cache", kernel_cache},
                        {"trusted_cache", state_->cache("triton-runtime")},
                        {"memory_bytes", spec.memory_bytes > 0 ? spec.memory_bytes : half_of_memory}};
  // If this fails, the server has gone, and Process says so.
  send_some(state_->control, request.dump(), std::array{their_channel.get(), their_output.get(), their_warden.get()},
            0);
  their_channel = {};
  their_output = {};
  their_warden = {};
  return Worker(std::make_unique<Worker::Process>(std::move(channel), std::move(output), std::move(warden),
                                                  state_->gate, spec.uses_gpu));
}

Worker ForkServer::spawn(const WorkerSpec& spec) {
  return fork(spec, spec.fills_kernel_cache ? state_->kernel_cache_of(spec.task) : "");
}

const Machine& ForkServer::machine(const std::string& next_module) {
  const std::lock_guard lock(state_->probing);
  if (!state_->machine) {
    // The probe runs nobody's code but ours, so every worker may load what it compiles.
    Worker probe = fork({.module = "kernelwright.worker.probe"}, state_->cache("triton-runtime"));
    if (!next_module.empty()) send_some(state_->control, json{{"module", next_module}}.dump(), {}, 0);
    const json found = probe.call("probe", json::object(), 300);
    state_->machine = machine_from(found);
    if (const std::string id = found.value("gpu_id", ""); !id.empty()) state_->gate.share_through(lock_file_of(id));
    state_->gate.add_capacity(found.value("free_bytes", int64_t{0}));
  }
  return *state_->machine;
}

bool ForkServer::reuses_workers() const { return state_->config.reuses_workers; }

GpuGate& ForkServer::gpu() {
  machine();
  return state_->gate;
}

}  // namespace kw
