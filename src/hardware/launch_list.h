#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace kw {

/// The addresses of the functions of CUDA's driver that launching needs. The framework has loaded it.
struct CudaDriver {
  uintptr_t launch_kernel_ex = 0;
  uintptr_t tensor_map_replace_address = 0;
  uintptr_t context_get_current = 0;
  uintptr_t context_set_current = 0;
};

struct KernelArgument {
  std::string bytes;  ///< as the kernel takes it: up to 8 for a number or a pointer, 128 for a tensor map
  int tensor = -1;    ///< if it points into one of the call's tensors, which
  int64_t offset = 0;
};

struct KernelLaunch {
  uintptr_t function = 0;
  std::array<unsigned, 3> grid{};
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  bool overlaps = false;  ///< with the kernel before it, by programmatic dependent launch
  std::vector<KernelArgument> arguments;
};

/// Compiled kernels with their arguments packed once, so that a call only fills in where its tensors lie.
class LaunchList {
 public:
  LaunchList(const CudaDriver& driver, uintptr_t context, std::vector<KernelLaunch> launches);

  /// From any thread. Throws an InternalError if the driver refuses.
  void run(uintptr_t stream, std::span<const uintptr_t> tensors) const;

 private:
  CudaDriver driver_;
  uintptr_t context_;
  std::vector<KernelLaunch> launches_;
  size_t most_arguments_ = 0;
};

}  // namespace kw
