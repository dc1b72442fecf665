#pragma once

#include <compare>
#include <optional>
#include <string>

#include "judge/process/worker.h"

namespace kw {

/// The first two numbers of a version.
struct Release {
  int major = 0;
  int minor = 0;

  /// "2.11.0+cu130" gives 2.11, and an empty text 0.0.
  static Release of(const std::string& version);
  std::string text() const;
  auto operator<=>(const Release&) const = default;
};

/// The releases of a framework that the tests have run on. The workers use their insides, so an older one is refused,
/// and a newer one may fail.
struct Tested {
  Release oldest;
  Release newest;
};

constexpr Tested kTestedTorch{{2, 11}, {2, 16}};
constexpr Tested kTestedTriton{{3, 6}, {3, 9}};
constexpr Tested kTestedJax{{0, 11}, {0, 12}};

/// Throws a UserError if its PyTorch or its Triton is too old.
void check_releases(const Machine& machine);

/// JAX 0.12 has dropped that back end, which leaves Mosaic GPU.
bool has_pallas_triton(const Machine& machine);

/// What to do if its NVIDIA driver is older than its build of PyTorch needs.
std::optional<std::string> advice_on_driver(const Machine& machine);

}  // namespace kw
