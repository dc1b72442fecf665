#include "judge/process/releases.h"

#include <fmt/core.h>

#include <sstream>

#include "base/error.h"

namespace kw {

Release Release::of(const std::string& version) {
  Release release;
  char dot = 0;
  std::istringstream(version) >> release.major >> dot >> release.minor;
  return release;
}

std::string Release::text() const { return fmt::format("{}.{}", major, minor); }

void check_releases(const Machine& machine) {
  if (Release::of(machine.torch) >= kTestedTorch.oldest && Release::of(machine.triton) >= kTestedTriton.oldest) return;
  throw UserError(fmt::format("Kernelwright needs at least PyTorch {} and Triton {}, and these are {} and {}",
                              kTestedTorch.oldest.text(), kTestedTriton.oldest.text(), machine.torch, machine.triton));
}

bool has_pallas_triton(const Machine& machine) { return Release::of(machine.jax) < Release{0, 12}; }

std::optional<std::string> advice_on_driver(const Machine& machine) {
  // From the CUDA toolkit's release notes. Any minor release runs on the first driver of its major one.
  constexpr int kForCuda12 = 525;
  constexpr int kForCuda13 = 580;
  const int driver = Release::of(machine.driver).major;
  const int needed = Release::of(machine.cuda).major >= 13 ? kForCuda13 : kForCuda12;
  if (machine.driver.empty() || machine.cuda.empty() || driver >= needed) return std::nullopt;
  return fmt::format("this PyTorch is built for CUDA {}, which needs driver {} or later, and the driver is {}: {}",
                     machine.cuda, needed, machine.driver,
                     driver >= kForCuda12 ? "update it, or install PyTorch's build for CUDA 12" : "update it");
}

}  // namespace kw
