#include "search/ascend_chip.h"

namespace kw {

std::string settled_chip(Target target, const std::string& named, const Machine& machine, std::string_view candidate) {
  if (!named.empty()) {
    check_runs_on(target, chip_named(named));
    return named;
  }
  const bool is_for_npu = machine.gpu.empty() && candidate.find("import torch_npu") != std::string_view::npos;
  if (target != Target::Ascend && !(target == Target::Fastest && (is_for_npu || !machine.npu.empty()))) return "";
  if (machine.npu.empty()) return "910b1";
  // A variant adds to its chip's name, as Ascend910B4-1 does. The fewest cores suit an unknown one best.
  std::string_view best = "910b4";
  for (const Chip& chip : chips()) {
    if (chip.npu && machine.npu.starts_with(chip.npu->soc)) best = chip.name;
  }
  return std::string(best);
}

}  // namespace kw
