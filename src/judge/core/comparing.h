#pragma once

#include "judge/core/judging.h"

// Holds an answer against the call that the reference's worker has staged.
namespace kw {

using protocol::Answer;

struct Assessment {
  bool is_right() const;

  TrialPlan trial;
  Answer answer = Answer::trial;
  std::string truth;
  Standard standard;
  std::optional<Standard> strict;  ///< while the verdict is still to say whether other rules' answer passes strict too
  std::vector<Measurement> outputs;
  std::vector<ErrorSize> plain_differences;  ///< before any tie was allowed for
  std::vector<Measurement> before_jumps;     ///< as another project's check sees them
};

/// Allows for ties and for the reference's own sensitivity before it finds an output wrong.
Assessment compare(Judging& judging, const TrialPlan& trial, Answer answer);

/// Throws a Ruling if the output is wrong. `is_staged`: the reference's worker still holds it, and can show how.
void settle(Judging& judging, const Assessment& assessment, size_t index, bool is_staged);

/// Draws the trial's inputs, and gives the form of what is expected. Nothing if the reference cannot take them.
/// `shared_state` is what may be perturbed; none for all.
std::optional<std::vector<protocol::Expected>> stage(Judging& judging, const TrialPlan& trial, uint64_t seed,
                                                     const std::optional<std::set<std::string>>& shared_state);

}  // namespace kw
