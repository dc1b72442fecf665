#pragma once

#include <string>

#include "app/settings.h"

namespace kw {

/// Tells this build of Kernelwright from every other, by the code of its package.
std::string build_digest();

/// Digests of all that a line of `bench` depends on, but the machine, the build and the timeout. They hold no path.
class BenchInputs {
 public:
  explicit BenchInputs(const Settings& settings);

  std::string digest_of(const Request& request) const;
  /// As the first release wrote it, which left out most settings. Empty if one of those is not at its default now.
  std::string first_digest_of(const Request& request) const;

 private:
  const Settings& settings_;
  std::string shared_;  ///< of what a request does not hold
};

}  // namespace kw
