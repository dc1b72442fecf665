#pragma once

#include <map>
#include <string>
#include <vector>

#include "hardware/chip.h"
#include "judge/verdict.h"

// Holds a traced Triton kernel against an NPU's limits, whoever wrote it.
namespace kw {

/// The type of a value in Triton's IR.
struct TracedType {
  std::vector<int64_t> shape;  ///< empty for a scalar
  std::string element;         ///< "f32", "i1", "!tt.ptr<f16>"
};

/// Reads "tensor<64x32xf32>" or a scalar's type.
TracedType traced_type(std::string_view text);

/// Operands and results are positions in TracedLaunch::values. A loop's or a branch's results are its body's
/// parameters; the operation "end" closes it, takes what the body yields, and gives its real results.
struct TracedOperation {
  std::string name;
  std::vector<size_t> operands;
  std::vector<size_t> results;
};

struct TracedLaunch {
  KernelProfile kernel;  ///< its name, line and settings
  std::vector<TracedType> values;
  std::vector<TracedOperation> operations;
  std::vector<std::string> pointers;  ///< the types of its tensors, as a signature spells them: "*u32"
  int64_t programs = 1;
  bool multibuffer = true;
  bool is_tuned = false;  ///< one of an autotuner's configurations, of which one that fits is enough
};

/// Why the chip would refuse the grid or a type.
std::vector<Diagnosis> npu_refusals(const TracedLaunch& launch, const Chip& chip);

/// The buffers that it is estimated to overflow, each with the sizes that would fit. The estimate counts multibuffering
/// and no temporaries.
std::vector<Diagnosis> npu_overflows(const TracedLaunch& launch, const Chip& chip);

/// Says which tile sizes would fit a kernel that the makers' compiler found to need `excess` times a buffer.
std::string smaller_tiles(const TracedLaunch& launch, const Chip& chip, double excess);

/// What is within the limits but slow: more programs than cores, and last axes that are padded.
std::vector<Diagnosis> npu_advice(const TracedLaunch& launch, const Chip& chip);

}  // namespace kw
