#pragma once

#include <vector>

#include "search/tuning/timer.h"

namespace kw {

/// Which of one step's results side with the majority; the earliest breaks a tie. This only keeps a miscompiled
/// schedule from winning by being fast, so it is coarse: accuracy is for the judge.
std::vector<bool> sides_with_majority(const std::vector<Fingerprint>& fingerprints);

}  // namespace kw
