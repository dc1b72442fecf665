#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/difficulty.h"
#include "data/generation_options.h"
#include "data/task_facts.h"

namespace kw {

struct SynthesisedTask {
  Task task;
  Difficulty difficulty;
};

/// Chains of 1 to 8 operators, no two with the same outline. Each chain grows one operator at a time, and is run and
/// screened at every length. The tasks depend only on the seed, and a larger count adds to those of a smaller.
/// They are added to the archive.
std::vector<SynthesisedTask> synthesise(const DataContext& context, const SynthesisOptions& options);

}  // namespace kw
