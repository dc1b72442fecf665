#include <fmt/core.h>

#include <span>

#include "judge/core/comparing.h"

namespace kw {
namespace {

/// The same for every judging, so that whether a task is valid is no matter of luck.
constexpr uint64_t screening_seed = 100;
constexpr std::array<double, 7> scales_to_try = {0, 32, 256, 0x1p11, 0x1p14, 0x1p17, 0x1p20};
constexpr size_t most_far_scales = 3;

std::vector<double> far_scales(Judging& judging) {
  if (!judging.has_branches) return {};
  const protocol::FindFarScales request{screening_seed, {scales_to_try.begin(), scales_to_try.end()}};
  std::vector<double> scales = judging.try_on_reference("branches", request);
  if (scales.size() > most_far_scales) scales.erase(scales.begin() + 1, scales.end() - (most_far_scales - 1));
  return scales;
}

bool rejects_a_constant(Judging& judging, const std::vector<TrialPlan>& trials) {
  uint64_t seed = screening_seed;
  stage(judging, trials.front(), seed, std::nullopt);
  judging.ask_reference(protocol::KeepAsConstant{});
  bool has_varied = false;
  for (const TrialPlan& trial : std::span(trials).subspan(1)) {
    if ((trial.is_substitute && has_varied) || !stage(judging, trial, seed += 100, std::nullopt)) continue;
    has_varied = true;
    if (!compare(judging, trial, Answer::constant).is_right()) return true;
  }
  return false;
}

}  // namespace

void screen_task(Judging& judging) {
  std::optional<Screening>& screening = judging.lessons.of_task.screening;
  const std::shared_ptr<SharedReference>& shared = judging.workers->reference.shared();
  const std::unique_lock lock = shared ? std::unique_lock(shared->screening_mutex) : std::unique_lock<std::mutex>();
  if (shared && !screening) screening = shared->screening;
  if (!screening) {
    judging.announce("screening the task");
    judging.ask_reference(protocol::Begin{screening_seed});
    const std::vector<double> scales = far_scales(judging);
    const bool is_valid = rejects_a_constant(judging, trials_for(judging.operators, judging.is_coarse, scales));
    // Whatever else the task can fail at must not wait for a candidate that gets that far.
    judging.ask_reference(protocol::EndTrial{});
    judging.ask_reference(protocol::RestoreWeights{});
    judging.ask_reference(protocol::StageRound{.count = 1, .seed = screening_seed});
    judging.ask_reference(protocol::TimeRound{.count = 1, .seed = screening_seed});
    screening = {is_valid, scales};
    if (shared) shared->screening = screening;
  }
  judging.lap("screening");
  if (!screening->is_valid) {
    throw Ruling{Status::bad_task, fmt::format("{}: a constant would pass: the output does not change by more than the "
                                               "limit with any inputs or weights tried",
                                               judging.task.source.name)};
  }
}

}  // namespace kw
