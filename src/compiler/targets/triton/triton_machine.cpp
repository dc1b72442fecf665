#include "compiler/targets/triton/triton_machine.h"

#include "compiler/targets/triton/triton_file.h"

namespace kw {

std::string TritonMachine::step_code(const Launches& launches, const std::string& name,
                                     const std::string& purpose) const {
  return kw::step_code(launches, name, purpose, chip);
}

std::string TritonMachine::step_file(const std::string& code) const { return kw::step_file(code); }

std::string TritonMachine::module_file(const HostPlan& planned, const std::string& code) const {
  return kw::module_file(planned, code, *this);
}

TargetTraits gpu_traits(const Chip& chip) {
  constexpr int kFirstWithDependentLaunch = 90;
  return {.has_threads = true,
          .packs_operands = true,
          .slices_sums = true,
          .has_float64 = true,
          .chooses_layouts = true,
          .stores_in_place = true,
          .fuses_attention = true,
          .fuses_horizontally = true,
          .loops_recurrences = true,
          .replays_launches = true,
          .overlaps_launches = chip.capability >= kFirstWithDependentLaunch,
          .has_run_time_sizes = true};
}

}  // namespace kw
