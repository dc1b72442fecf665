#include "judge/backends/jax/jax_backend.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <future>

#include "hardware/chip.h"
#include "judge/diagnose/pallas_diagnosis.h"
#include "judge/diagnose/tool_output.h"
#include "judge/protocol/jax.h"

namespace kw {
namespace {

constexpr double start_timeout_s = 120;
constexpr size_t max_kernels = 200;

const Chip* named_chip(const JudgeOptions& options) {
  return options.chip.empty() ? nullptr : &chip_named(options.chip);
}

std::optional<protocol::JaxChip> in_jax_words(const Chip* chip) {
  if (chip == nullptr) return std::nullopt;
  std::string name(chip->name);
  for (char& letter : name) letter = chip->tpu ? letter : static_cast<char>(std::toupper(letter));
  return protocol::JaxChip{chip->tpu ? "tpu" : "cuda", (chip->tpu ? "TPU " : "NVIDIA ") + name, chip->capability};
}

std::vector<PallasBlock> blocks_from(const std::vector<protocol::CallBlock>& found) {
  std::vector<PallasBlock> blocks;
  blocks.reserve(found.size());
  for (const protocol::CallBlock& block : found) {
    blocks.push_back({block.shape, block.array.value_or(protocol::Extents{}), block.element_bytes,
                      block.in_vmem.value_or(true), block.overwrites_operand.value_or(false),
                      block.overhang_written.value_or(0)});
  }
  return blocks;
}

PallasKernel kernel_from(const protocol::PallasCall& found) {
  PallasKernel kernel{{.name = found.name,
                       .own = true,
                       .launches = 1,
                       .line = found.line,
                       .grid = found.grid,
                       .shared_bytes = found.shared_bytes,
                       .argument_bytes = found.argument_bytes,
                       .settings = found.settings,
                       .listings = found.listings.value_or(protocol::Listings{})},
                      found.backend,
                      found.interpreted,
                      blocks_from(found.blocks),
                      blocks_from(found.scratch)};
  KernelProfile& profile = kernel.profile;
  profile.grid.resize(std::max<size_t>(profile.grid.size(), 3), 1);
  for (const PallasBlock& block : kernel.blocks) profile.block_shapes.push_back(block.shape);
  const auto report = profile.listings.find("ptxas");
  for (const KernelProfile& assembled : parse_ptxas(report == profile.listings.end() ? "" : report->second)) {
    if (assembled.name != profile.name && profile.registers) continue;
    profile.registers = assembled.registers;
    profile.spill_bytes = assembled.spill_bytes;
  }
  return kernel;
}

std::vector<PallasKernel> ask_for_kernels(Judging& judging, bool listings) {
  const protocol::JaxProgram found = judging.ask_candidate(protocol::ListPallasKernels{listings});
  Verdict& verdict = judging.verdict;
  JaxRecord record = verdict.jax.value_or(JaxRecord{});
  record.jaxpr = found.jaxpr;
  record.stablehlo = found.stablehlo;
  verdict.jax = record;
  verdict.library_calls.clear();
  for (const std::string& name : found.library_calls) verdict.library_calls.push_back("jax." + name.substr(0, 100));
  std::vector<PallasKernel> kernels;
  verdict.kernels.clear();
  for (const protocol::PallasCall& entry : found.kernels) {
    kernels.push_back(kernel_from(entry));
    if (!entry.line) kernels.back().profile.line = line_defining(entry.name, judging.code);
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

bool is_open_ended(const std::string& primitive) {
  return primitive == "while" || primitive.find("wait") != std::string::npos ||
         primitive.find("callback") != std::string::npos;
}

/// Whatever stops the candidate from being traced or lowered is a compile error.
template <class Request>
void compile_step(Judging& judging, const Request& request) {
  Worker& worker = judging.workers->candidate;
  try {
    worker.thaw();
    ask(worker, request, judging.options.timeout_s - worker.busy_s());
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

std::string JaxBackend::obstacle(const Machine& machine) const {
  return std::string(machine.jax.empty() ? kInstallJax : "");
}

void JaxBackend::adapt(Machine& machine, JudgeOptions& options, Lessons& lessons) const {
  const Chip* chip = named_chip(options);
  if (chip != nullptr) check_runs_on(Target::Pallas, *chip);
  if (lessons.must_interpret || !machine.jax_has_cuda || (chip != nullptr && chip->tpu)) machine.gpu.clear();
  options.peers = {Peer::compile};
  lessons.needs_all_queues = true;
}

WorkerPair JaxBackend::start_workers(Judging& judging, const std::string& /*key*/) const {
  judging.verdict.jax = JaxRecord{judging.machine.jax};
  const Chip* chip = named_chip(judging.options);
  const GpuGate::Lease lease(judging.server.gpu(), judging.on_gpu() ? GpuUse::shared : GpuUse::none);
  const bool makes_way = !judging.on_gpu() && !judging.server.machine().gpu.empty();  // for those who are timing
  const auto start = [&](const char* module) {
    Worker worker = judging.server.spawn({.module = module, .uses_gpu = !makes_way});
    ask(worker, protocol::StartJax{judging.on_gpu(), chip != nullptr && chip->tpu}, start_timeout_s);
    ask(worker, protocol::WarmUp{}, start_timeout_s);
    worker.reset_accounts();
    return worker;
  };
  auto candidate = std::async(std::launch::async, start, "kernelwright.pallas.candidate");
  return {ReferenceWorker(start("kernelwright.pallas.reference")), candidate.get()};
}

void JaxBackend::describe_task(Judging& judging) const { judging.ask_reference(protocol::DescribeTask{judging.task}); }

void JaxBackend::inspect_candidate(Judging& judging) const {
  judging.announce("tracing");
  const protocol::JaxInputs inputs = judging.ask_reference(protocol::DescribeTask{judging.task});
  JaxRecord record{judging.machine.jax, inputs.shapes, inputs.dtypes};
  judging.verdict.jax = record;
  compile_step(judging, protocol::Inspect{judging.task, judging.code, judging.candidate.name,
                                          in_jax_words(chip_to_lower_for(judging, ""))});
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
  if (judging.is_interpreted())
    judging.may_hang = std::ranges::any_of(judging.ask_candidate(protocol::ListPrimitives{}), is_open_ended);
  const Chip* chip = chip_to_lower_for(judging, record.backend);
  const bool is_for_tpu = chip != nullptr && chip->tpu;
  if (record.backend.empty() && (chip != nullptr || judging.on_gpu()))
    record.backend = is_for_tpu ? "mosaic_tpu" : "triton";
  judging.verdict.jax = record;
  for (const PallasKernel& kernel : kernels) {
    if (const auto found = refusal_by_chip(kernel, chip)) reject(judging, Status::compile_error, *found);
  }
  compile_step(judging, protocol::Lower{in_jax_words(chip)});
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

/// XLA tunes the reference's products beside the device, for longer than anyone may otherwise keep it.
void JaxBackend::compile_on_device(Judging& judging) const {
  if (!judging.on_gpu()) return;
  judging.lease.emplace(judging.server.gpu(), GpuUse::shared);
  judging.lap("waiting");
  judging.ask_reference(protocol::CompileOnDevice{});
  judging.lap("compiling");
}

void JaxBackend::finish_timing(Judging& judging) const {
  for (auto& [name, jitted] : judging.verdict.peers)
    jitted.device_ms = judging.ask_reference(protocol::TimePeerOnDevice{});
}

void JaxBackend::reword(Diagnosis& diagnosis) const { reword_for_pallas(diagnosis); }

void JaxBackend::list_kernels(Judging& judging) const { ask_for_kernels(judging, judging.options.profile); }

std::string JaxBackend::conclude(Judging& judging) const {
  const Verdict& verdict = judging.verdict;
  if (!verdict.candidate) return "correct in Pallas's interpret mode, so nothing was timed";
  std::string text = fmt::format("correct, and {:.2f}× as fast as plain JAX", verdict.speedup.value_or(0));
  for (const auto& [name, jitted] : verdict.peers)
    text += fmt::format(", {:.2f}× as fast as jax.jit", jitted.ms / verdict.candidate->ms);
  return text;
}

}  // namespace kw
