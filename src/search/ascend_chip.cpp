#include "search/ascend_chip.h"

#include "hardware/device.h"

namespace kw {

std::string settled_chip(Target target, const std::string& named, const Machine& machine, std::string_view candidate) {
  if (!named.empty()) {
    check_runs_on(target, chip_named(named));
    return named;
  }
  const bool is_for_npu = machine.gpu.empty() && candidate.find("import torch_npu") != std::string_view::npos;
  if (target != Target::Ascend && !(target == Target::Fastest && (is_for_npu || !machine.npu.empty()))) return "";
  return machine.npu.empty() ? "910b1" : std::string(chip_of_npu(machine.npu).name);
}

}  // namespace kw
