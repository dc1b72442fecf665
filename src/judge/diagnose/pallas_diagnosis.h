#pragma once

#include "hardware/chip.h"
#include "judge/verdict.h"

namespace kw {

/// An operand, a result, or scratch memory.
struct PallasBlock {
  std::vector<int64_t> shape;
  std::vector<int64_t> array;  ///< empty for scratch memory
  int64_t element_bytes = 4;
  bool in_vmem = true;              ///< where it would lie on a TPU
  bool overwrites_operand = false;  ///< the kernel stores to it, though no result is aliased with it
  int64_t overhang_written = 0;     ///< positions past the array's end that the last program stores to without a mask
};

struct PallasKernel {
  KernelProfile profile;
  std::string backend;  ///< as JaxRecord's, if the kernel names one
  bool is_interpreted = false;
  std::vector<PallasBlock> blocks;
  std::vector<PallasBlock> scratch;
};

/// Why the kernel cannot run on `chip`, among the reasons that JAX's lowering does not check. It may be null.
std::optional<Diagnosis> refusal_by_chip(const PallasKernel& kernel, const Chip* chip);

/// A store that interpret mode and a TPU contain, but that on a GPU lands in another array or in an operand.
std::optional<Diagnosis> stray_write_of(const PallasKernel& kernel);

/// An error of Pallas's, Mosaic's or XLA's. `line` is where it was raised.
std::optional<Diagnosis> diagnose_pallas(const std::string& text, std::optional<int> line);

/// Rewords advice that names Triton's or PyTorch's functions.
void reword_for_pallas(Diagnosis& diagnosis);

}  // namespace kw
