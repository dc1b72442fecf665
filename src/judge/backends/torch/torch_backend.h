#pragma once

#include "judge/core/backend.h"

namespace kw {

/// PyTorch tasks, with kernels for NVIDIA's GPUs. Without one, Triton's interpreter stands in.
class TorchBackend : public Backend {
 public:
  explicit TorchBackend(Traits of = {}) : Backend(of) {}

  WorkerPair start_workers(Judging& judging, const std::string& key) const override;
  void ready_candidate(Judging& judging) const override;
  void list_kernels(Judging& judging) const override;
  std::string conclude(Judging& judging) const override;

 protected:
  static std::string speed_message(const Verdict& verdict);
};

}  // namespace kw
