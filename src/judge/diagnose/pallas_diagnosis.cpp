#include "judge/diagnose/pallas_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/plural.h"
#include "base/text.h"
#include "judge/diagnose/log_symptom.h"

namespace kw {
namespace {

constexpr std::string_view tpu_block_cause = "A block's last two sizes do not fit the TPU's tiles of 8 by 128.";
constexpr std::string_view tpu_block_fix =
    "Make the last size a multiple of 128 and the one before it a multiple of 8, or either the array's own. Give "
    "arrays of fewer than two axes another of extent one.";
constexpr std::string_view primitive_cause = "The kernel uses an operation that this back end of Pallas lacks.";
constexpr std::string_view primitive_fix =
    "Write it with simpler operations, index the ref instead of the value (ref[pl.ds(start, size)]), or do it outside "
    "the kernel.";
constexpr std::string_view vmem_cause = "The kernel's blocks and scratch memory do not fit in VMEM.";

/// The first that matches wins.
constexpr auto pallas_symptoms = std::to_array<LogSymptom>({
    {"of your block shape are divisible by 8 and 128", "tpu_block_shape", tpu_block_cause, tpu_block_fix},
    {"requires that rank 1 block", "tpu_block_shape", tpu_block_cause, tpu_block_fix},
    {"supports only blocks of rank >= 1", "tpu_block_shape", tpu_block_cause, tpu_block_fix},
    {"memory in memory space vmem", "vmem_overflow", vmem_cause, "Halve a block, or raise vmem_limit_bytes."},
    {"whose size is a power of 2", "range_not_power_of_two",
     "A block's size is not a power of two, which a GPU's must be.",
     "Round each size up with pl.next_power_of_2, and mask the excess with plgpu.load and plgpu.store."},
    {"Maximum allowed number of elements is", "block_too_large", "A block has more than 1,048,576 elements.",
     "Use a grid of smaller blocks, or loop over slices of the ref with pl.ds."},
    {"Shared memory size limit exceeded", "shared_memory",
     "The kernel needs more shared memory than one block can have.",
     "Lower num_stages, or halve a block: each stage holds one tile of every operand."},
    {"exceeds available shared memory", "shared_memory", "The kernel needs more shared memory than one block can have.",
     "Lower max_concurrent_steps, or halve a block: each step in flight holds one of every operand."},
    {"cannot import name 'triton' from 'jax.experimental.pallas'", "wrong_backend",
     "Pallas has had no Triton back end since JAX 0.12.",
     "Write for jax.experimental.pallas.mosaic_gpu, and launch with its `kernel`."},
    {"Unimplemented primitive in Pallas", "unsupported_primitive", primitive_cause, primitive_fix},
    {"Cannot do int indexing on TPU", "unsupported_primitive", primitive_cause, primitive_fix},
    {"not implemented in the Triton backend", "wrong_backend", "The kernel uses what only a TPU has.",
     "On a GPU, carry totals through lax.fori_loop instead of scratch memory, and load indices inside the kernel."},
    {"Only interpret mode is supported on CPU", "no_accelerator", "Pallas compiles no kernels for a CPU.",
     "Pass interpret=True to check the numbers, or run on a GPU or a TPU."},
    {"'jax.experimental.pallas' has no attribute", "no_such_function", "Pallas has no such function in this version.",
     "pl.load and pl.store are gone: index the ref, or for masks use load and store of "
     "jax.experimental.pallas.triton."},
    {"pallas_call() got an unexpected keyword argument", "no_such_function", "pallas_call has no such argument.",
     "The back end and its settings go in compiler_params, as its own CompilerParams."},
    {"captures constants", "captured_constant", "The kernel reads an array from outside itself.",
     "Pass the array as an operand, or build it inside the kernel."},
    {"Index map function", "index_map", "An index map does not fit its block.",
     "Take one argument for each axis of the grid, and return one block index for each axis of the array."},
    {"<lambda>() takes", "index_map", "An index map does not fit the grid.",
     "Take one argument for each axis of the grid."},
    {"<lambda>() missing", "index_map", "An index map does not fit the grid.",
     "Take one argument for each axis of the grid."},
    {"must have the same number of dimensions as the array shape", "block_rank",
     "A block has another rank than its array.",
     "Give the block one size for each axis of the array. None takes one position and drops the axis."},
    {"Invalid shape for `swap`", "shape_mismatch", "A value has another shape than the block that it is stored to.",
     "Match out_specs to what the kernel computes, with keepdims=True after a reduction if the block keeps that axis."},
    {"Invalid dtype for `swap`", "type_mismatch", "A value has another dtype than the ref that it is stored to.",
     "Convert it with .astype(ref.dtype)."},
    {"should return None", "kernel_returns", "The kernel returns a value.", "Store results to the output refs."},
    {"TracerBoolConversionError", "traced_condition",
     "Python branches on a value that is known only when the code runs.", "Use jnp.where, pl.when or lax.fori_loop."},
});

int64_t rounded_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

/// As VMEM holds it, in whole tiles. Sizes are a candidate's, so the arithmetic is in doubles.
double vmem_bytes_of(const PallasBlock& block, const TpuLimits& limits) {
  if (!block.in_vmem) return 0;
  auto bytes = static_cast<double>(block.element_bytes);
  const int64_t packed = std::max<int64_t>(1, 4 / std::max<int64_t>(1, block.element_bytes));
  for (size_t axis = 0; axis < block.shape.size(); ++axis) {
    const int64_t size = std::clamp<int64_t>(block.shape[axis], 0, int64_t{1} << 40);
    const size_t from_last = block.shape.size() - axis;
    const int64_t unit = from_last == 1 ? limits.lanes : (from_last == 2 && size > 1 ? limits.sublanes * packed : 1);
    bytes *= static_cast<double>(rounded_up(size, unit));
  }
  // The next block is fetched while this one is in use.
  return block.array.empty() || block.array == block.shape ? bytes : 2 * bytes;
}

std::optional<Diagnosis> vmem_overflow(const PallasKernel& kernel, const TpuLimits& limits) {
  std::vector<PallasBlock> all = kernel.blocks;
  all.insert(all.end(), kernel.scratch.begin(), kernel.scratch.end());
  double total = 0;
  for (const PallasBlock& block : all) total += vmem_bytes_of(block, limits);
  const auto asked = kernel.profile.settings.find("vmem_limit_bytes");
  const auto limit = static_cast<double>(asked == kernel.profile.settings.end()
                                             ? limits.vmem_bytes
                                             : std::clamp<int64_t>(asked->second, 1, limits.vmem_bytes));
  if (total <= limit) return std::nullopt;
  const PallasBlock& largest = *std::max_element(all.begin(), all.end(), [&](const auto& a, const auto& b) {
    return vmem_bytes_of(a, limits) < vmem_bytes_of(b, limits);
  });
  // All blocks shrink alike, and one that is no longer the whole array is held twice.
  PallasBlock smaller = largest;
  const double share = vmem_bytes_of(largest, limits) / total;
  for (size_t axis = 0; axis < smaller.shape.size(); ++axis) {
    const size_t from_last = smaller.shape.size() - axis;
    const int64_t unit = from_last == 1 ? limits.lanes : (from_last == 2 ? limits.sublanes : 1);
    while (vmem_bytes_of(smaller, limits) > share * limit && smaller.shape[axis] >= 2 * unit) {
      smaller.shape[axis] = smaller.shape[axis] / 2 / unit * unit;
    }
  }
  constexpr double mebibyte = 1 << 20;
  return Diagnosis{
      "vmem_overflow",
      std::string(vmem_cause),
      fmt::format("Make the block ({}) at most ({}), and the others smaller alike, with more steps in the grid.",
                  join_numbers(largest.shape), join_numbers(smaller.shape)),
      fmt::format("its blocks take {:.1f} MiB of VMEM, and it may use {:.0f} MiB", total / mebibyte, limit / mebibyte),
      kernel.profile.line,
      kernel.profile.name};
}

}  // namespace

std::optional<Diagnosis> refusal_by_chip(const PallasKernel& kernel, const Chip* chip) {
  if (chip == nullptr) return std::nullopt;
  if (!kernel.backend.empty() && (kernel.backend == "mosaic_tpu") != chip->tpu.has_value()) {
    return Diagnosis{"wrong_backend",
                     "The kernel is written for another kind of chip.",
                     chip->tpu ? "Use jax.experimental.pallas.tpu's CompilerParams, and plain indexing of refs."
                               : "Launch it with jax.experimental.pallas.mosaic_gpu's `kernel`.",
                     fmt::format("its back end is {}, and the chip is the {}", kernel.backend, chip->name),
                     kernel.profile.line,
                     kernel.profile.name};
  }
  return chip->tpu ? vmem_overflow(kernel, *chip->tpu) : std::nullopt;
}

std::optional<Diagnosis> stray_write_of(const PallasKernel& kernel) {
  for (const PallasBlock& block : kernel.blocks) {
    if (block.overwrites_operand) {
      return Diagnosis{"operand_overwritten",
                       "The kernel stores to an operand, which on a GPU changes the caller's array.",
                       "Store to an output ref, or name the operand in input_output_aliases.",
                       "it writes to its input",
                       kernel.profile.line,
                       kernel.profile.name};
    }
    if (block.overhang_written <= 0) continue;
    return Diagnosis{
        "illegal_address",
        "On a GPU nothing clips a block to its array.",
        "Mask the last block with plgpu.load and plgpu.store, or use a block that divides the array.",
        fmt::format("it stores {} past the end of an array of ({}), in blocks of ({})",
                    counted(block.overhang_written, "position"), join_numbers(block.array), join_numbers(block.shape)),
        kernel.profile.line,
        kernel.profile.name};
  }
  return std::nullopt;
}

std::optional<Diagnosis> diagnose_pallas(const std::string& text, std::optional<int> line) {
  if (text.find("jax") == std::string::npos && text.find("allas") == std::string::npos &&
      text.find("RESOURCE_EXHAUSTED") == std::string::npos) {
    return std::nullopt;
  }
  for (const auto& [phrase, kind, cause, fix] : pallas_symptoms) {
    const size_t at = text.rfind(phrase);
    if (at == std::string::npos) continue;
    const size_t start = text.rfind('\n', at) + 1;
    return Diagnosis{std::string(kind), std::string(cause), std::string(fix),
                     text.substr(start, std::min<size_t>(text.find('\n', at) - start, 600)), line};
  }
  return std::nullopt;
}

void reword_for_pallas(Diagnosis& diagnosis) {
  if (diagnosis.kind == "precision") {
    diagnosis.cause = "The answer is close, but less accurate than JAX's.";
    diagnosis.fix =
        "Keep values and sums in float32, add long sums block by block, leave a dot's precision alone or make "
        "it HIGHEST, and use exact formulas.";
  } else if (diagnosis.kind == "wrong_tail") {
    diagnosis.fix = "Size the grid with pl.cdiv, and keep what lies past the array's end out of sums with jnp.where.";
  } else if (diagnosis.kind == "overflow") {
    diagnosis.cause += " Interpret mode also gives NaN for what was never stored, or lies past an array's end.";
    diagnosis.fix =
        "Make the grid cover the whole output, zero an accumulator in the first step, mask the last block, "
        "and subtract the maximum before exp.";
  }
  for (size_t at = 0; (at = diagnosis.evidence.find("PyTorch")) != std::string::npos;)
    diagnosis.evidence.replace(at, 7, "JAX");
}

}  // namespace kw
