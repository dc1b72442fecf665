#include "judge/pallas.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <future>

#include "hardware/chip.h"
#include "judge/pallas_diagnosis.h"
#include "judge/tool_output.h"

namespace kw {
namespace {

using nlohmann::json;

constexpr double start_timeout_s = 120;
constexpr size_t max_kernels = 200;

const Chip* named_chip(const JudgeOptions& options) {
  return options.chip.empty() ? nullptr : &chip_named(options.chip);
}

json chip_json(const Chip* chip) {
  if (chip == nullptr) return nullptr;
  std::string name(chip->name);
  for (char& letter : name) letter = chip->tpu ? letter : static_cast<char>(std::toupper(letter));
  return {{"platform", chip->tpu ? "tpu" : "cuda"},
          {"kind", (chip->tpu ? "TPU " : "NVIDIA ") + name},
          {"capability", chip->capability}};
}

std::vector<PallasBlock> blocks_from(const json& found) {
  std::vector<PallasBlock> blocks;
  for (const json& block : found) {
    blocks.push_back({block.at("shape"), block.value("array", std::vector<int64_t>{}), block.at("element_bytes"),
                      block.value("in_vmem", true), block.value("overwrites_operand", false),
                      block.value("overhang_written", 0)});
  }
  return blocks;
}

PallasKernel kernel_from(const json& found) {
  PallasKernel kernel{{.name = found.at("name"), .own = true, .launches = 1},
                      found.at("backend"),
                      found.at("interpreted"),
                      blocks_from(found.at("blocks")),
                      blocks_from(found.at("scratch"))};
  KernelProfile& profile = kernel.profile;
  if (!found.at("line").is_null()) profile.line = found["line"].get<int>();
  profile.grid = found.at("grid").get<std::vector<int64_t>>();
  profile.grid.resize(std::max<size_t>(profile.grid.size(), 3), 1);
  for (const PallasBlock& block : kernel.blocks) profile.block_shapes.push_back(block.shape);
  profile.argument_bytes = found.at("argument_bytes").get<int64_t>();
  profile.settings = found.at("settings").get<std::map<std::string, int64_t>>();
  if (found.contains("shared_bytes")) profile.shared_bytes = found["shared_bytes"].get<int64_t>();
  profile.listings = found.value("listings", std::map<std::string, std::string>{});
  for (const KernelProfile& assembled : parse_ptxas(found.value("/listings/ptxas"_json_pointer, ""))) {
    if (assembled.name != profile.name && profile.registers) continue;
    profile.registers = assembled.registers;
    profile.spill_bytes = assembled.spill_bytes;
  }
  return kernel;
}

std::vector<PallasKernel> ask_for_kernels(Judging& judging, bool listings) {
  const json found = judging.ask_candidate("pallas_kernels", {{"listings", listings}});
  Verdict& verdict = judging.verdict;
  JaxRecord record = verdict.jax.value_or(JaxRecord{});
  record.jaxpr = found.at("jaxpr");
  record.stablehlo = found.at("stablehlo");
  verdict.jax = record;
  verdict.library_calls.clear();
  for (const std::string name : found.at("library_calls"))
    verdict.library_calls.push_back("jax." + name.substr(0, 100));
  std::vector<PallasKernel> kernels;
  verdict.kernels.clear();
  for (const json& entry : found.at("kernels")) {
    kernels.push_back(kernel_from(entry));
    const KernelProfile& added = kernels.back().profile;
    const auto same = std::find_if(verdict.kernels.begin(), verdict.kernels.end(), [&](const KernelProfile& known) {
      return known.name == added.name && known.grid == added.grid && known.block_shapes == added.block_shapes;
    });
    if (same != verdict.kernels.end()) {
      ++same->launches;
      same->argument_bytes = same->argument_bytes.value_or(0) + added.argument_bytes.value_or(0);
    } else if (verdict.kernels.size() < max_kernels) {
      verdict.kernels.push_back(added);
    }
  }
  return kernels;
}

/// Whatever stops the candidate from being traced or lowered is a compile error.
void compile_step(Judging& judging, std::string_view handler, const json& arguments) {
  Worker& worker = judging.workers->candidate;
  try {
    worker.thaw();
    worker.call(handler, arguments, judging.options.timeout_s - worker.busy_s());
  } catch (const WorkerFailure& failure) {
    judging.blame_candidate(failure, true);
  }
}

[[noreturn]] void reject(Judging& judging, Status status, const Diagnosis& found) {
  judging.verdict.diagnosis = {found};
  throw Ruling{status, fmt::format("{}: {}", found.kernel, found.evidence)};
}

/// The chip that the kernels are lowered for when they are interpreted: the one named, else one of their back end's.
const Chip* chip_to_lower_for(const Judging& judging, const std::string& backend) {
  if (judging.on_gpu()) return nullptr;
  if (const Chip* chip = named_chip(judging.options)) return chip;
  return backend.empty() ? nullptr : &chip_named(backend == "mosaic_tpu" ? "v5e" : "h100");
}

}  // namespace

void adapt_to_jax(Machine& machine, JudgeOptions& options, const Lessons& lessons) {
  const Chip* chip = named_chip(options);
  if (chip != nullptr) check_runs_on(Target::Pallas, *chip);
  if (lessons.must_interpret || !machine.jax_has_cuda || (chip != nullptr && chip->tpu)) machine.gpu.clear();
  options.peers = {Peer::compile};
}

WorkerPair start_jax_workers(Judging& judging) {
  const Chip* chip = named_chip(judging.options);
  const GpuGate::Lease lease(judging.server.gpu(), judging.on_gpu() ? GpuUse::shared : GpuUse::none);
  const bool makes_way = !judging.on_gpu() && !judging.server.machine().gpu.empty();  // for those who are timing
  const auto start = [&](const char* module) {
    Worker worker = judging.server.spawn({.module = module, .uses_gpu = !makes_way});
    worker.call("start", {{"on_gpu", judging.on_gpu()}, {"is_for_tpu", chip != nullptr && chip->tpu}}, start_timeout_s);
    worker.call("warm_up", {}, start_timeout_s);
    worker.reset_busy_time();
    return worker;
  };
  auto candidate = std::async(std::launch::async, start, "kernelwright.pallas.candidate");
  return {ReferenceWorker(start("kernelwright.pallas.reference")), candidate.get()};
}

void check_pallas_candidate(Judging& judging) {
  judging.announce("tracing");
  const json inputs = judging.ask_reference("describe", {{"task", judging.task}});
  JaxRecord record{judging.machine.jax, inputs.at("shapes"), inputs.at("dtypes")};
  judging.verdict.jax = record;
  compile_step(judging, "inspect",
               {{"task", judging.task},
                {"text", judging.code},
                {"name", judging.candidate.name},
                {"chip", chip_json(chip_to_lower_for(judging, ""))}});
  const std::vector<PallasKernel> kernels = ask_for_kernels(judging, false);
  for (const PallasKernel& kernel : kernels) {
    if (record.backend.empty()) record.backend = kernel.backend;
    if (judging.on_gpu() && (kernel.is_interpreted || kernel.backend == "mosaic_tpu")) {
      judging.lessons.must_interpret = true;
      throw Retry{};
    }
    if (kernel.is_interpreted && judging.lessons.must_interpret) {
      judging.note(
          fmt::format("{} asks for interpret mode, whose time is no speed: remove interpret=True to have it timed",
                      kernel.profile.name));
    }
  }
  const Chip* chip = chip_to_lower_for(judging, record.backend);
  const bool is_for_tpu = chip != nullptr && chip->tpu;
  if (record.backend.empty() && (chip != nullptr || judging.on_gpu()))
    record.backend = is_for_tpu ? "mosaic_tpu" : "triton";
  judging.verdict.jax = record;
  for (const PallasKernel& kernel : kernels) {
    if (const auto found = misfit_of(kernel, chip)) reject(judging, Status::compile_error, *found);
  }
  compile_step(judging, "lower", {{"chip", chip_json(chip)}});
  ask_for_kernels(judging, false);
  for (const PallasKernel& kernel : record.backend == "triton" ? kernels : std::vector<PallasKernel>{}) {
    if (const auto found = stray_write_of(kernel)) reject(judging, Status::wrong, *found);
  }
  if (chip != nullptr && !kernels.empty()) {
    judging.note(fmt::format("its kernels lower for the {}{} at this size, through jax.export; they did not run there",
                             is_for_tpu ? "TPU " : "", chip->name));
  } else if (!judging.on_gpu() && !kernels.empty()) {
    judging.note(
        "its kernels name no back end, so they were only interpreted: --chip also lowers them for a GPU or a TPU");
  }
  if (!judging.machine.jax_has_cuda && !judging.server.machine().gpu.empty() && !is_for_tpu) {
    judging.note("JAX's CUDA plug-in is not installed, so the GPU was not used");
  }
  judging.workers->candidate.thaw();
  judging.lap("tracing");
}

void list_pallas_kernels(Judging& judging) { ask_for_kernels(judging, judging.options.profile); }

std::string jax_pass_message(const Judging& judging) {
  const Verdict& verdict = judging.verdict;
  if (!verdict.candidate) return "correct in Pallas's interpret mode, so nothing was timed";
  std::string text = fmt::format("correct, and {:.2f}× as fast as plain JAX", verdict.speedup.value_or(0));
  for (const auto& [name, jitted] : verdict.peers)
    text += fmt::format(", {:.2f}× as fast as jax.jit", jitted.ms / verdict.candidate->ms);
  return text;
}

}  // namespace kw
