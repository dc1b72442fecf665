#include <fmt/core.h>

#include <algorithm>

#include "judge/comparing.h"
#include "judge/npu_judging.h"
#include "judge/output_diagnosis.h"
#include "judge/tool_output.h"

namespace kw {
namespace {

using nlohmann::json;

constexpr int random_draws = 8;
constexpr int most_configurations = 64;
constexpr double max_replay_gap = 1e-6;
constexpr double anything = 1e299;

void check_forms(const json& expected, const json& got) {
  const auto is_output = [](const json& entry) { return entry.at("role") == "output"; };
  const auto count = static_cast<size_t>(std::count_if(expected.begin(), expected.end(), is_output));
  if (got.size() != count) {
    throw Ruling{Status::wrong,
                 fmt::format("the candidate returns {} tensor(s), and the reference {}", got.size(), count)};
  }
  for (size_t i = 0; i < count; ++i) {
    for (const char* aspect : {"name", "shape", "dtype"}) {
      if (got.at(i).at(aspect) == expected[i].at(aspect)) continue;
      throw Ruling{Status::wrong, fmt::format("{} has the {} {:.200}, and the reference's has {}",
                                              expected[i].at("name").get<std::string>(), aspect, got[i][aspect].dump(),
                                              expected[i][aspect].dump())};
    }
  }
}

void check_buffers(Judging& judging) {
  std::set<std::string> shared = judging.shared_state;
  for (const std::string& name : judging.updated_state) {
    if (shared.contains(name)) continue;
    throw Ruling{Status::wrong,
                 fmt::format("the reference updates its buffer {}, which the candidate does not have", name)};
  }
  for (const std::string& name : judging.kept_state()) shared.erase(name);
  if (const json changed = judging.ask_reference("changed_buffers", {{"names", shared}}); !changed.empty()) {
    throw Ruling{Status::wrong, fmt::format("the candidate changed the buffer {}, which the reference leaves alone",
                                            changed.at(0).get<std::string>())};
  }
}

ToleranceReport kernelbench_report(const Assessment& assessment) {
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    const Measurement& output = assessment.outputs[i];
    const std::string fault = output.is_returned ? fault_under_allclose(output, Rules::kernelbench) : "";
    if (fault.empty()) continue;
    std::string reason = fmt::format("{}: {}", output.name, fault);
    if (output.epsilon > 0 && assessment.standard.has_truth && output.candidate.mean < output.reference.mean) {
      reason +=
          fmt::format("; the candidate is closer to float64 than the reference is (mean error {:.2g} against {:.2g})",
                      output.candidate.mean, output.reference.mean);
    }
    return {false, reason};
  }
  return {.passes = true};
}

/// Each element has two right values, and `gap` is the distance from the nearer.
void check_outcomes(const Assessment& assessment, const Measurement& output, const ErrorSize& gap) {
  const ErrorSize limit = limit_for(output, assessment.standard);
  const ErrorSize own = larger_of(output.reference, output.stray);
  if (gap.mean <= limit.mean + own.mean && gap.worst <= limit.worst + own.worst) return;
  throw Ruling{Status::wrong, fmt::format("{} is wrong on {}: it is random, and up to {:.2g} from either of the values "
                                          "that the reference gives each element",
                                          output.name, assessment.trial.name, gap.worst)};
}

/// A random output may rightly come from another stream of random numbers.
void compare_distributions(Judging& judging, const Assessment& assessment) {
  for (int draw = 0; draw < random_draws; ++draw) {
    build_candidate(judging);
    judging.ask_candidate("run", {{"seed", judging.next_seed()}, {"replay", false}});
    check_inputs_intact(judging);
    judging.ask_reference("collect_draws", {{"seed", judging.next_seed()}});
  }
  const std::vector<std::vector<std::vector<double>>> distances = judging.ask_reference("draw_distances");
  const json gaps = judging.ask_reference("draw_gaps");
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    const Measurement& output = assessment.outputs[i];
    if (fault_in(output, assessment.standard).empty()) continue;
    if (!same_distribution(distances.at(i))) {
      throw Ruling{Status::wrong, fmt::format("{} is wrong on {}: it is random, and matches the reference neither for "
                                              "the same seed nor in distribution",
                                              output.name, assessment.trial.name)};
    }
    // Two draws of a few elements can be almost any distance apart.
    const double chance = *std::max_element(distances[i].at(1).begin(), distances[i][1].end());
    judging.only_in_distribution.emplace(i, output.elements < 1024 ? anything : 2 * chance);
    if (!gaps.at(i).is_null()) check_outcomes(assessment, output, gaps[i]);
    judging.note(fmt::format("{} is random and was compared in distribution, over {} draws{}", output.name,
                             random_draws, gaps[i].is_null() ? ": small errors cannot be seen" : ""));
  }
}

void check_call(Judging& judging, const json& expected, const json& ran) {
  check_forms(expected, ran.at("outputs"));
  check_inputs_intact(judging);
  if (const int64_t overrun = ran.at("overrun_bytes"); overrun > 0) {
    judging.verdict.diagnosis = {diagnose_overrun(overrun, judging.landmarks())};
    throw Ruling{Status::wrong, fmt::format("the candidate wrote {} bytes past the end of a tensor", overrun)};
  }
}

json run_candidate(Judging& judging, uint64_t seed, bool is_first) {
  build_candidate(judging);
  judging.lap("checking");
  if (is_first && judging.autotunes) judging.take_gpu(GpuUse::exclusive);
  const bool replays = judging.work != OwnWork::real;
  json ran = judging.ask_candidate(
      "run", {{"seed", seed}, {"replay", replays}, {"sees_copies", !judging.options.allow_library}});
  judging.lap(is_first ? "first call" : "checking");
  if (is_first && judging.autotunes) judging.take_gpu(GpuUse::shared);

  // The third replay, if there is one, also makes the copies that the kernels made.
  const std::vector<double> gaps = ran.at("replay_gaps");
  const auto match = std::find_if(gaps.begin(), gaps.end(), [](double gap) { return gap <= max_replay_gap; });
  const OwnWork work = match == gaps.end() ? OwnWork::real : match - gaps.begin() < 2 ? OwnWork::none : OwnWork::copies;
  judging.work = std::max(judging.work, work);
  if (is_first) {
    judging.written_bytes = ran.at("written_bytes");
    if (!judging.verdict.jax) judging.verdict.library_calls = library_calls_among(ran.at("operators"));
  }
  return ran;
}

void remember_first(Judging& judging, const Assessment& assessment) {
  judging.verdict.kernelbench = kernelbench_report(assessment);
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    Measurement output = assessment.outputs[i];
    const bool has_ties = output.epsilon > 0 && assessment.plain_differences[i].worst > output.difference.size.worst;
    if (has_ties) output.difference.size = assessment.plain_differences[i];
    Usual& usual = judging.usual.emplace_back();
    usual.asked = usual_difference(output, assessment.standard);
    usual.strict = usual_difference(output, assessment.strict.value_or(assessment.standard));
  }
}

void settle_output(Judging& judging, const Assessment& assessment, size_t index, bool is_staged) {
  if (judging.only_in_distribution.contains(index)) return;
  settle(judging, assessment, index, is_staged);
  if (assessment.strict && !fault_in(assessment.outputs[index], *assessment.strict).empty())
    judging.may_pass_strict = false;
}

bool can_wait(const Measurement& output) { return is_only_rounding(output) && output.difference.unlike_nonfinite == 0; }

void settle_at_once(Judging& judging, const Assessment& assessment) {
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    if (!can_wait(assessment.outputs[i])) settle_output(judging, assessment, i, true);
  }
}

/// An output that is zero but for rounding in one trial is held to the size that it has in the others.
void settle_rounding(Judging& judging, const std::vector<Assessment>& assessments) {
  for (Assessment assessment : assessments) {
    for (size_t i = 0; i < assessment.outputs.size(); ++i) {
      Measurement& output = assessment.outputs[i];
      if (!can_wait(output)) continue;
      const bool was_right = fault_in(output, assessment.standard).empty();
      for (const Assessment& other : assessments) {
        const ErrorSize& scale = other.outputs.at(i).scale;
        if (!other.trial.is_probe && scale.mean > output.scale.mean) output.scale = scale;
      }
      if (!was_right || assessment.standard.rules == Rules::strict) settle_output(judging, assessment, i, false);
      if (assessment.trial.is_varied) continue;
      judging.usual[i].asked = larger_of(judging.usual[i].asked, usual_difference(output, assessment.standard));
      judging.usual[i].strict = usual_difference(output, assessment.strict.value_or(assessment.standard));
    }
  }
}

/// Any of an autotuner's configurations may be the fastest on another day, or on another GPU.
void try_configurations(Judging& judging, TrialPlan trial, const json& expected, uint64_t seed, int count) {
  const std::string inputs = trial.name;
  for (int number = judging.on_gpu() ? 0 : 1; number < std::min(count, most_configurations); ++number) {
    if (judging.workers->candidate.busy_s() > judging.options.timeout_s / 2)
      return judging.note(fmt::format("there was time for {} of the {} autotuned configurations", number, count));
    build_candidate(judging);
    const json ran = judging.ask_candidate("run", {{"seed", seed}, {"replay", false}, {"configuration", number}});
    const std::string settings = ran.at("configuration").get<std::string>().substr(0, 200);
    trial.name = fmt::format("{} with the autotuned configuration {}", inputs, settings);
    try {
      check_call(judging, expected, ran);
      settle_at_once(judging, compare(judging, trial, Answer::trial));
    } catch (const Ruling& ruling) {
      if (ruling.status == Status::wrong) blame_configuration(settings, judging.landmarks(), judging.verdict.diagnosis);
      throw;
    }
  }
}

}  // namespace

void build_candidate(Judging& judging) {
  const json built = judging.ask_candidate("build", {{"keeps_baked", judging.options.rules != Rules::strict}});
  judging.shared_state = built.at("shared").get<std::set<std::string>>();
  judging.baked_state = built.at("baked").get<std::map<std::string, int>>();
}

void check_inputs_intact(Judging& judging) {
  if (judging.ask_reference("restore_inputs", {{"side", "candidate"}}) == true) return;
  judging.verdict.diagnosis = {diagnose_overwritten_input(judging.landmarks())};
  throw Ruling{Status::wrong, "the candidate wrote to its inputs, or just outside them"};
}

void check_timed_call(Judging& judging, int slot, uint64_t seed) {
  judging.ask_reference("expect", {{"slot", slot}, {"seed", seed}});
  const Assessment assessment = compare(judging, {"the new values of a timed call", false}, Answer::timed);
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    const Difference& difference = assessment.outputs[i].difference;
    if (difference.unlike_nonfinite == 0 && judging.is_usual(i, difference.size)) continue;
    settle_output(judging, assessment, i, true);
  }
  judging.ask_reference("end_trial");
}

void run_trials(Judging& judging) {
  const std::vector<double> far_scales = judging.lessons.of_task.screening.value_or(Screening{}).far_scales;
  std::vector<Assessment> done;
  for (const TrialPlan& trial : trials_for(judging.operators, judging.is_coarse, far_scales)) {
    if (trial.is_substitute && done.size() > 1) continue;
    judging.announce(fmt::format("checking on {}", trial.name));
    const uint64_t seed = judging.next_seed();
    const std::optional<json> expected = stage(judging, trial, seed, judging.shared_state);
    if (!expected) {
      judging.note(fmt::format("not tried on {}: the reference fails or is not finite there", trial.name));
      continue;
    }
    const json ran = run_candidate(judging, seed, done.empty());
    check_call(judging, *expected, ran);
    const Assessment& assessment = done.emplace_back(compare(judging, trial, Answer::trial));
    if (!trial.is_varied) remember_first(judging, assessment);
    check_buffers(judging);
    if (judging.is_random && !assessment.is_right()) compare_distributions(judging, assessment);
    settle_at_once(judging, assessment);
    if (const int count = ran.value("configurations", 0); count > 1 && !trial.is_varied && npu_of(judging) == nullptr)
      try_configurations(judging, trial, *expected, seed, count);
    judging.ask_reference("end_trial");
  }
  settle_rounding(judging, done);
  judging.lap("checking");
}

}  // namespace kw
