#include "hardware/launch_list.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace kw {

namespace {

// As in cuda.h, which the build does not have.

constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchAttribute {
  int id = 0;
  alignas(8) std::array<int, 16> value{};
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  uintptr_t stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

constexpr size_t kTensorMapBytes = 128;

struct alignas(kTensorMapBytes) Slot {
  std::array<char, kTensorMapBytes> bytes;
};

template <class... Arguments>
void call(uintptr_t function, const char* name, Arguments... arguments) {
  if (const int error = std::bit_cast<int (*)(Arguments...)>(function)(arguments...))
    throw InternalError(fmt::format("{} failed with CUDA's error {}", name, error));
}

}  // namespace

LaunchList::LaunchList(const CudaDriver& driver, uintptr_t context, std::vector<KernelLaunch> launches)
    : driver_(driver), context_(context), launches_(std::move(launches)) {
  std::erase_if(launches_, [](const KernelLaunch& it) { return std::ranges::count(it.grid, 0U) > 0; });
  for (KernelLaunch& launch : launches_) {
    most_arguments_ = std::max(most_arguments_, launch.arguments.size());
    for (KernelArgument& it : launch.arguments)
      it.bytes.resize(it.bytes.size() > sizeof(uintptr_t) ? kTensorMapBytes : sizeof(uintptr_t));
  }
}

void LaunchList::run(uintptr_t stream, std::span<const uintptr_t> tensors) const {
  uintptr_t current = 0;
  call(driver_.context_get_current, "cuCtxGetCurrent", &current);
  if (current == 0) call(driver_.context_set_current, "cuCtxSetCurrent", context_);  // a new thread has none

  thread_local std::vector<Slot> slots;
  thread_local std::vector<void*> pointers;
  while (slots.size() < most_arguments_) slots.emplace_back();
  pointers.resize(slots.size());
  for (const KernelLaunch& launch : launches_) {
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      const auto& [bytes, tensor, offset] = launch.arguments[i];
      pointers[i] = std::memcpy(&slots[i], bytes.data(), bytes.size());
      if (tensor < 0) continue;
      const uintptr_t address = tensors[tensor] + offset;
      if (bytes.size() == kTensorMapBytes) {
        call(driver_.tensor_map_replace_address, "cuTensorMapReplaceAddress", pointers[i], address);
      } else {
        std::memcpy(pointers[i], &address, sizeof address);
      }
    }
    LaunchAttribute overlap{kProgrammaticStreamSerialization, {1}};
    const LaunchConfig config{launch.grid, {launch.threads, 1, 1},   launch.shared_bytes, stream,
                              &overlap,    launch.overlaps ? 1U : 0U};
    call(driver_.launch_kernel_ex, "cuLaunchKernelEx", &config, launch.function, pointers.data(), uintptr_t{0});
  }
}

}  // namespace kw
