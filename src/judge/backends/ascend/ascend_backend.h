#pragma once

#include "hardware/chip.h"
#include "judge/backends/torch/torch_backend.h"

namespace kw {

/// PyTorch tasks, with Triton kernels for an Ascend NPU. Without one, they are interpreted and held to its limits.
class AscendBackend final : public TorchBackend {
 public:
  AscendBackend(const Chip& chip, bool has_npu);

  std::string obstacle(const Machine& machine) const override;
  WorkerPair start_workers(Judging& judging, const std::string& key) const override;
  /// Gives a worker that runs the candidate on the NPU, or one that pretends to have an NPU and has traced the
  /// candidate's launches on fake tensors, at sizes of any bulk.
  void ready_candidate(Judging& judging) const override;
  void check_launches(Judging& judging) const override;
  /// On an NPU, it reads the times and the diagnosis from msprof.
  std::string conclude(Judging& judging) const override;
  void list_failed_kernels(Judging& judging) const override;

 private:
  const Chip& chip_;
};

}  // namespace kw
