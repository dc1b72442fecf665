#pragma once

#include <string>
#include <vector>

#include "judge/judge.h"

namespace kw {

struct Repair {
  std::string text;  ///< the candidate's code, unchanged if nothing helped
  Verdict verdict;   ///< on `text`
  std::vector<std::string> changes;
  Verdict before;  ///< on the candidate as it came
};

/// Mends what other block sizes, warps and stages can mend: compile errors about them, exceeded resources and spills.
/// Every edit is judged; one that only removes a spill is kept unless it is measured to be slower.
Repair repair(Judge& judge, const Task& task, const Source& candidate, const JudgeOptions& options);

}  // namespace kw
