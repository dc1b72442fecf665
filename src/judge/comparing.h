#pragma once

#include "judge/judging.h"

// Holds an answer against the call that the reference's worker has staged.
namespace kw {

/// Whose answer: the candidate's in a trial or in a timed call, or the reference's own from the first trial.
enum class Answer { trial, timed, constant };

struct Assessment {
  bool is_right() const;

  TrialPlan trial;
  Answer answer = Answer::trial;
  std::string truth;
  Standard standard;
  std::optional<Standard> strict;  ///< while the verdict is still to say whether other rules' answer passes strict too
  std::vector<Measurement> outputs;
  std::vector<ErrorSize> plain_differences;  ///< before any tie was allowed for
};

/// Allows for ties and for the reference's own sensitivity before it finds an output wrong.
Assessment compare(Judging& judging, const TrialPlan& trial, Answer answer);

/// Throws a Ruling if the output is wrong. `is_staged`: the reference's worker still holds it, and can show how.
void settle(Judging& judging, const Assessment& assessment, size_t index, bool is_staged);

/// Draws the trial's inputs, and gives the form of what is expected. Nothing if the reference cannot take them.
/// `shared_state` is what may be perturbed; null for all.
std::optional<nlohmann::json> stage(Judging& judging, const TrialPlan& trial, uint64_t seed,
                                    const nlohmann::json& shared_state);

/// A request that gives the reference other inputs than the task's. Nothing if it fails, now or in an earlier attempt.
std::optional<nlohmann::json> try_on_reference(Judging& judging, const std::string& name, std::string_view handler,
                                               const nlohmann::json& arguments);

}  // namespace kw
