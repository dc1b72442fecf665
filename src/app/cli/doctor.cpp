#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "app/cli/commands.h"
#include "app/output.h"
#include "base/error.h"
#include "base/files.h"
#include "judge/process/releases.h"
#include "search/capture.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

struct Finding {
  std::string subject;
  std::string state;
  std::string advice;  ///< empty if all is well
  bool blocks = false;
};

bool on_path(const std::string& program) {
  std::istringstream folders(environment_variable("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (access(fmt::format("{}/{}", folder, program).c_str(), X_OK) == 0) return true;
  }
  return false;
}

Finding tool(const std::string& subject, bool found, const std::string& advice, bool needed = false) {
  return {subject, found ? "found" : "not found", found ? "" : advice, needed && !found};
}

Finding release_finding(const std::string& subject, const std::string& version, const Tested& tested) {
  if (Release::of(version) <= tested.newest) return {subject, version};
  return {subject, version + ", which is untested",
          fmt::format("if something fails, try {} {}", subject, tested.newest.text())};
}

Finding gpu_finding(const Machine& machine) {
  constexpr int kAmpere = 80;
  const Chip& chip = chip_of(machine);
  return {"gpu",
          fmt::format("{}, {} GiB, sm_{}, {} cores with {} KiB of shared memory", machine.gpu,
                      machine.memory_bytes >> 30, chip.capability, chip.cores, chip.shared_bytes_per_block >> 10),
          machine.capability < kAmpere
              ? "Triton uses no tensor cores before sm_80, so expect products to stay with PyTorch"
              : ""};
}

Finding state_finding() {
  const std::string probe = fmt::format("{}/doctor.{}", state_folder(), getpid());
  try {
    write_file(probe, "");
  } catch (const UserError& error) {
    return {"state folder", error.what(), "set KERNELWRIGHT_HOME to a folder that you can write to", true};
  }
  unlink(probe.c_str());
  return {"state folder", state_folder()};
}

Finding pallas_finding(const Machine& machine) {
  if (machine.jax.empty())
    return {"target pallas", "JAX is not installed", "for JAX tasks: pip install 'kernelwright[jax]'"};
  const bool has_gpu = !machine.gpu.empty();
  return {"target pallas",
          fmt::format("{}; for a TPU it is lowered and interpreted, never run",
                      has_gpu && machine.jax_has_cuda ? "compiles, runs and is timed"
                                                      : "judged in interpret mode, so nothing is timed"),
          has_gpu && !machine.jax_has_cuda ? "to use the GPU: pip install 'jax[cuda13]'" : ""};
}

void add_ascend_findings(const Machine& machine, std::vector<Finding>& findings) {
  const std::string install =
      "pip install triton-ascend ascendnpu-ir in another environment, and name its python in "
      "KERNELWRIGHT_ASCEND_PYTHON";
  if (!machine.ascend_failure.empty()) findings.push_back({"triton-ascend", machine.ascend_failure, install});
  if (!machine.triton_ascend.empty()) findings.push_back({"triton-ascend", machine.triton_ascend});
  if (!machine.npu.empty()) {
    findings.push_back({"npu", machine.npu});
    findings.push_back({"target ascend", "compiles and runs; this has never been tried on a real NPU"});
    findings.push_back(tool("msprof", on_path("msprof"), "source CANN's set_env.sh: without msprof nothing is timed"));
    return;
  }
  if (!visible_npus().empty()) {
    findings.push_back({"npu", "present, but not in use",
                        "name a Python with torch_npu and triton-ascend in KERNELWRIGHT_ASCEND_PYTHON"});
  }
  findings.push_back({"target ascend",
                      fmt::format("compiles, and is judged in Triton's interpreter and {}; nothing is timed",
                                  machine.has_ascend_compiler ? "by the makers' compiler" : "against estimated limits"),
                      machine.has_ascend_compiler ? "" : "to have the makers' compiler check it, " + install});
}

std::vector<Finding> examine(const Machine& machine) {
  const bool gpu = !machine.gpu.empty();
  std::vector<Finding> findings{{"kernelwright", KERNELWRIGHT_VERSION},
                                {"python", machine.python},
                                release_finding("torch", machine.torch, kTestedTorch),
                                release_finding("triton", machine.triton, kTestedTriton)};
  if (!machine.jax.empty()) findings.push_back(release_finding("jax", machine.jax, kTestedJax));
  if (gpu) {
    findings.push_back(gpu_finding(machine));
    findings.push_back({"driver", fmt::format("{}, with CUDA {}", machine.driver, machine.cuda),
                        advice_on_driver(machine).value_or("")});
    findings.push_back({"target triton", "compiles, runs and is timed"});
    findings.push_back(tool("C compiler", std::getenv("CC") != nullptr || on_path("gcc") || on_path("clang"),
                            "Triton builds its launchers with one: install gcc and python3-dev", /*needed=*/true));
  } else {
    findings.push_back(
        {"gpu", "none", "to tune and time, use an NVIDIA GPU with its driver and a CUDA build of torch"});
    findings.push_back({"target triton", "compiles, and is judged in Triton's interpreter; nothing is timed"});
  }
  findings.push_back(pallas_finding(machine));
  add_ascend_findings(machine, findings);
  findings.push_back(tool("nvcc", on_path("nvcc"), "install the CUDA toolkit to judge load_inline candidates"));
  if (machine.sandbox_gaps.empty()) findings.push_back({"sandbox", "complete"});
  for (const std::string& gap : machine.sandbox_gaps) {
    findings.push_back({"sandbox", gap, "judge untrusted code only inside a container or virtual machine"});
  }
  findings.push_back(state_finding());
  return findings;
}

}  // namespace

int run_doctor(const Settings& settings) {
  Machine machine;
  std::vector<Finding> findings;
  try {
    const std::string npu = settings.no_gpu || visible_npus().empty() ? "" : visible_npus()[0];
    machine = ForkServer({.python = settings.python, .use_gpu = !settings.no_gpu, .npu = npu}).machine();
    findings = examine(machine);
  } catch (const std::runtime_error& error) {
    findings = {{"workers", error.what(),
                 fmt::format("they need numpy, and torch {} or later with its own triton", kTestedTorch.oldest.text()),
                 true}};
  }

  bool ready = true;
  Json json = machine_json(machine);
  for (const Finding& finding : findings) {
    ready = ready && !finding.blocks;
    json["findings"].push_back({{"subject", finding.subject},
                                {"state", finding.state},
                                {"advice", finding.advice.empty() ? Json() : Json(finding.advice)}});
    if (settings.json) continue;
    print(fmt::format("{:<14} {}\n", finding.subject, finding.state));
    if (!finding.advice.empty()) print(fmt::format("{:<14} -> {}\n", "", finding.advice));
  }
  json["ready"] = ready;
  if (settings.json) print_json(json);
  return ready ? kExitPass : kExitOtherVerdict;
}

}  // namespace kw
