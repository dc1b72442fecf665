#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "data/generation_options.h"
#include "data/tasks/difficulty.h"
#include "data/tasks/task_facts.h"

namespace kw {

struct SynthesisedTask {
  Task task;
  Difficulty difficulty;
  std::map<std::string, int64_t> small_sizes;  ///< for `--set`: those at which it was grown
  double estimated_ms = 0;                     ///< of eager on an H100, at its real sizes
  double estimated_room = 0;                   ///< as `room_of` has it
};

/// What came of one number's graph.
struct GrownTask {
  SynthesisedTask made;  ///< its name has no number yet
  TaskFacts facts;       ///< at its real sizes; the outline is empty if nothing came of it
  std::string fault;     ///< the last one met
};

/// It depends only on the seed and the number.
GrownTask grow_task(const DataContext& context, const SynthesisOptions& options, uint64_t number);

/// So many graphs in a row that give no new task mean that none will.
inline constexpr size_t kMostBarrenGraphs = 50;

/// Graphs of operators and of blocks of real networks, no two with the same outline. Each grows a step at a time at
/// small sizes, and is run and screened after each. Then it gets real sizes. The tasks depend only on the seed, and a
/// larger count adds to those of a smaller. They are added to the archive.
std::vector<SynthesisedTask> synthesise(const DataContext& context, const SynthesisOptions& options);

}  // namespace kw
