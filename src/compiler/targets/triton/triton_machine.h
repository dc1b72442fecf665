#pragma once

#include "compiler/target_machine.h"

namespace kw {

/// Triton's kernels in a PyTorch module. The CUDA templates and Triton-Ascend build on it.
class TritonMachine : public TargetMachine {
 public:
  using TargetMachine::TargetMachine;

  std::string_view library() const override { return "PyTorch"; }
  bool needs_device_argument() const override { return true; }
  std::string step_code(const Launches& launches, const std::string& name, const std::string& purpose) const override;
  std::string step_file(const std::string& code) const override;
  std::string module_file(const HostPlan& planned, const std::string& code) const override;
};

/// Those of Triton on a GPU.
TargetTraits gpu_traits(const Chip& chip);

}  // namespace kw
