#pragma once

#include <chrono>

namespace kw {

/// Seconds on a clock that never steps.
inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace kw
