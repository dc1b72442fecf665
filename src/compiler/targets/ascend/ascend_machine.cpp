#include "compiler/targets/ascend/ascend_machine.h"

#include "compiler/lower/lower.h"
#include "compiler/targets/ascend/npu_schedules.h"
#include "compiler/targets/triton/triton_machine.h"

namespace kw {

namespace {

/// The buffer holds a tile of float32 values two dozen times over.
constexpr int64_t kBytesForHeldElement = 96;

class AscendMachine : public TritonMachine {
 public:
  AscendMachine(const Chip& on, const NpuLimits& limits)
      : TritonMachine(on, {.slices_sums = true,
                           .largest_held_tile = limits.unified_buffer_bytes / kBytesForHeldElement,
                           .most_tile_axes = kMostTileAxes}),
        limits_(limits) {}

  std::set<int> declined(const SourceGraph& source) const override {
    std::set<int> found = TritonMachine::declined(source);
    found.merge(operators_beyond(limits_, lower(source)));
    return found;
  }

  std::vector<Schedule> schedules(const Graph& graph, const Kernel& kernel, const Space& space) const override {
    return distinct(npu_schedules(graph, kernel, space, chip));
  }

 private:
  const NpuLimits& limits_;
};

}  // namespace

std::unique_ptr<TargetMachine> ascend_machine(const Chip& chip, const NpuLimits& limits) {
  return std::make_unique<AscendMachine>(chip, limits);
}

}  // namespace kw
