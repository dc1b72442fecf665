#pragma once

#include "compiler/target_machine.h"
#include "compiler/tiler/tiler.h"
#include "kernels/source.h"

namespace kw {

struct Launch {
  std::string role;     ///< "kernel", "merge", "sequel", "watch", "exact" or "exact_merge"
  std::string purpose;  ///< a sentence, for all but the first
  tile::Program program;
};

/// A launch of CUDA C++.
struct CudaCall {
  CudaKernel kernel;
  Extent blocks = 0;
  std::vector<std::string> arguments;   ///< in Python
  std::vector<Extent> sizes;            ///< the named ones in those
  std::vector<tile::Buffer> partials;   ///< as TiledKernel's
  std::optional<tile::Buffer> misfits;  ///< where it reports that a float32 operand did not fit float16
};

/// All that runs for one kernel, in order.
struct Launches {
  std::vector<tile::Buffer> inputs;
  std::vector<tile::Buffer> outputs;
  std::vector<tile::Buffer> scratch;
  std::map<std::string, std::string> placed;  ///< the outputs that are not allocated, and the input that each goes into
  std::optional<CudaCall> cuda;
  std::vector<Launch> launches;
  std::string origin;  ///< the user's lines whose indices it checks: "model.py:12"
};

/// The named sizes that its allocations, grids and kernels use.
std::vector<Extent> sizes_of(const Launches& all);

/// The kernel itself, the merging of its partial results if it splits a reduction, and if it is guarded, the same
/// again from the original operands, which runs only when they did not fit.
Launches launches_of(const Graph& graph, const Kernel& kernel, const Schedule& schedule, const Names& names,
                     const TargetMachine& target, bool with_fallback);

/// The same, with `call` in place of the kernel itself.
Launches launches_of(const Graph& graph, const Kernel& kernel, CudaCall call, const Names& names,
                     const TargetMachine& target, bool with_fallback);

/// One launch of a program that does all the kernel's work.
Launches launches_of(const Graph& graph, const Kernel& kernel, tile::Program program, const Names& names,
                     const TargetMachine& target);

}  // namespace kw
