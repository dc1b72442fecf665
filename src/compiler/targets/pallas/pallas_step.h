#pragma once

#include "compiler/targets/pallas/pallas_ops.h"
#include "compiler/tiler/launches.h"

namespace kw {

/// An array as `pl.pallas_call` takes or gives it.
struct PallasArray {
  std::string text;  ///< an operand's expression, or the name for a result
  FixedShape shape;
  DType dtype = DType::Float32;
  std::string spec;
};

struct PallasCall {
  std::string kernel;
  FixedShape grid;
  std::vector<PallasArray> operands;
  std::vector<PallasArray> results;
  std::vector<std::string> prefetched;     ///< operands that a TPU's index maps read, which come before the others
  std::vector<std::string> grid_settings;  ///< further keyword arguments that belong with the grid
  std::vector<std::string> settings;
};

/// The statement that makes the call, inside a function.
std::string pallas_call_lines(const PallasCall& call, const PallasDialect& dialect);

/// A block spec. A size of 0 drops its axis.
std::string block_spec(const FixedShape& block, const std::vector<std::string>& parameters,
                       const std::vector<std::string>& index);

/// The lines from `def` to the docstring, after two empty ones.
std::string function_head(const std::string& name, const std::vector<std::string>& parameters,
                          const std::string& purpose);

std::string reshaped(const std::string& array, const FixedShape& from, const FixedShape& to);

/// A step's kernels for a GPU, and the function that calls them.
std::string pallas_step_code(const Launches& launches, const std::string& name, const std::string& purpose,
                             const PallasDialect& dialect);

}  // namespace kw
