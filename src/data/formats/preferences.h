#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "judge/verdict.h"

namespace kw {

/// An attempt, as far as it takes to compare it with others for the same prompt.
struct Contender {
  int64_t attempt = 0;
  std::string code;  ///< a digest
  bool failed = false;
  bool may_be_chosen = false;  ///< a pass that the filters admit
  double merit = 0;
  std::string device;
  std::optional<Interval> speedup;  ///< 95% confidence
};

/// Pairs the best answer with each other program that failed, and the fastest on a device with each that is clearly
/// slower there. Gives the places of the chosen and the rejected. A program that has passed is never a failure.
std::vector<std::pair<size_t, size_t>> preferences_among(const std::vector<Contender>& contenders,
                                                         const std::function<bool(int64_t attempt)>& is_refuted);

}  // namespace kw
