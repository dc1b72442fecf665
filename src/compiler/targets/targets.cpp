#include "compiler/targets/targets.h"

#include <fmt/core.h>

#include "base/error.h"
#include "compiler/targets/ascend/ascend_machine.h"
#include "compiler/targets/cuda/cuda_machine.h"
#include "compiler/targets/pallas/pallas_machine.h"
#include "compiler/targets/triton/triton_machine.h"

namespace kw {

std::unique_ptr<TargetMachine> target_machine(const SourceGraph& source, const Chip& chip, const Choices& choices) {
  const Target target = choices.target;
  if (source.jax) {
    if (target != Target::Pallas && target != Target::Fastest)
      throw UserError(fmt::format("the target {} is for PyTorch tasks; a JAX task's is pallas", name_of(target)));
    check_runs_on(Target::Pallas, chip);
    return pallas_machine(source, chip, choices);
  }
  if (target == Target::Pallas || chip.tpu)
    throw UserError("Pallas kernels are written for JAX tasks, and this is a PyTorch task");
  if (target == Target::Cuda) return cuda_machine(chip, CudaUse::Everywhere);
  if (chip.npu) return ascend_machine(chip, *chip.npu);
  if (target == Target::Fastest && choices.is_timed && has_templates(chip))
    return cuda_machine(chip, CudaUse::WhereFaster);
  return std::make_unique<TritonMachine>(chip, gpu_traits(chip));
}

}  // namespace kw
