#include <fmt/core.h>

#include <algorithm>

#include "base/plural.h"
#include "base/text.h"
#include "judge/core/backend.h"
#include "judge/core/comparing.h"
#include "judge/diagnose/output_diagnosis.h"
#include "judge/diagnose/tool_output.h"

namespace kw {
namespace {

using Expectation = std::vector<protocol::Expected>;

constexpr int random_draws = 8;
constexpr int most_configurations = 64;
constexpr double max_replay_gap = 1e-6;
constexpr double anything = 1e299;

/// The aspects of a form that must agree, each with its value in words.
std::array<std::pair<std::string_view, std::string>, 3> aspects_of(const protocol::TensorForm& form) {
  return {{{"name", '"' + form.name + '"'},
           {"shape", '[' + join_numbers(form.shape, ",") + ']'},
           {"dtype", '"' + form.dtype + '"'}}};
}

void check_forms(const Expectation& expected, const std::vector<protocol::TensorForm>& got) {
  const auto is_output = [](const protocol::Expected& entry) { return entry.is_returned; };
  const auto count = static_cast<size_t>(std::count_if(expected.begin(), expected.end(), is_output));
  if (got.size() != count) {
    throw Ruling{Status::wrong,
                 fmt::format("the candidate returns {}, and the reference {}", counted(got.size(), "tensor"), count)};
  }
  for (size_t i = 0; i < count; ++i) {
    const auto ours = aspects_of(got[i]);
    const auto theirs = aspects_of(expected[i].form);
    const auto [own, right] = std::mismatch(ours.begin(), ours.end(), theirs.begin());
    if (own == ours.end()) continue;
    throw Ruling{Status::wrong, fmt::format("{} has the {} {:.200}, and the reference's has {}", expected[i].form.name,
                                            own->first, own->second, right->second)};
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
  if (const protocol::Names changed = judging.ask_reference(protocol::FindChangedBuffers{shared}); !changed.empty()) {
    throw Ruling{Status::wrong,
                 fmt::format("the candidate changed the buffer {}, which the reference leaves alone", changed[0])};
  }
}

ToleranceReport kernelbench_report(const Assessment& assessment) {
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    const Measurement& output = assessment.before_jumps[i];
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
    judging.ask_candidate(protocol::Run{judging.next_seed()});
    check_inputs_intact(judging);
    judging.ask_reference(protocol::CollectDraws{judging.next_seed()});
  }
  const auto distances = judging.ask_reference(protocol::DrawDistances{});
  const auto gaps = judging.ask_reference(protocol::DrawGaps{});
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
    const std::optional<ErrorSize>& gap = gaps.at(i);
    if (gap) check_outcomes(assessment, output, *gap);
    judging.note(fmt::format("{} is random and was compared in distribution, over {} draws{}", output.name,
                             random_draws, gap ? "" : ": small errors cannot be seen"));
  }
}

void check_call(Judging& judging, const Expectation& expected, const protocol::Ran& ran) {
  check_forms(expected, ran.outputs);
  check_inputs_intact(judging);
  if (const int64_t overrun = ran.overrun_bytes; overrun > 0) {
    judging.verdict.diagnosis = {diagnose_overrun(overrun, judging.landmarks())};
    throw Ruling{Status::wrong,
                 fmt::format("the candidate wrote {} past the end of a tensor", counted(overrun, "byte"))};
  }
}

protocol::Ran run_candidate(Judging& judging, uint64_t seed, bool is_first) {
  build_candidate(judging);
  judging.lap("checking");
  if (is_first && judging.autotunes) judging.take_gpu(GpuUse::exclusive);
  const bool replays = judging.work != OwnWork::real;
  protocol::Ran ran = judging.ask_candidate(
      protocol::Run{.seed = seed, .replay = replays, .sees_copies = !judging.options.allow_library});
  judging.lap(is_first ? "first call" : "checking");
  if (is_first && judging.autotunes) judging.take_gpu(GpuUse::shared);

  // The third replay, if there is one, also makes the copies that the kernels made.
  const std::vector<double>& gaps = ran.replay_gaps;
  const auto match = std::find_if(gaps.begin(), gaps.end(), [](double gap) { return gap <= max_replay_gap; });
  const OwnWork work = match == gaps.end() ? OwnWork::real : match - gaps.begin() < 2 ? OwnWork::none : OwnWork::copies;
  judging.work = std::max(judging.work, work);
  if (is_first) {
    judging.written_bytes = ran.written_bytes;
    if (!ran.operators.empty()) judging.verdict.library_calls = library_calls_among(ran.operators);
  }
  return ran;
}

void remember_first(Judging& judging, const Assessment& assessment) {
  judging.verdict.kernelbench = kernelbench_report(assessment);
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    Measurement output = assessment.outputs[i];
    const double after_ties = assessment.before_jumps[i].difference.size.worst;
    const bool has_ties = output.epsilon > 0 && assessment.plain_differences[i].worst > after_ties;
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
void try_configurations(Judging& judging, TrialPlan trial, const Expectation& expected, uint64_t seed, int count) {
  const std::string inputs = trial.name;
  for (int number = judging.on_gpu() ? 0 : 1; number < std::min(count, most_configurations); ++number) {
    if (judging.workers->candidate.busy_s() > judging.options.timeout_s / 2)
      return judging.note(fmt::format("there was time for {} of the {} autotuned configurations", number, count));
    build_candidate(judging);
    const protocol::Ran ran = judging.ask_candidate(protocol::Run{.seed = seed, .configuration = number});
    const std::string settings = ran.configuration.value_or("").substr(0, 200);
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
  protocol::Built built = judging.ask_candidate(protocol::Build{.keeps_baked = judging.options.rules != Rules::strict});
  judging.shared_state = std::move(built.shared);
  judging.baked_state = std::move(built.baked);
}

void check_inputs_intact(Judging& judging) {
  if (judging.ask_reference(protocol::RestoreInputs{protocol::Side::candidate})) return;
  judging.verdict.diagnosis = {diagnose_overwritten_input(judging.landmarks())};
  throw Ruling{Status::wrong, "the candidate wrote to its inputs, or just outside them"};
}

void check_timed_call(Judging& judging, int slot, uint64_t seed) {
  judging.ask_reference(protocol::Expect{slot, seed});
  const Assessment assessment = compare(judging, {"the new values of a timed call", false}, Answer::timed);
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    const Difference& difference = assessment.outputs[i].difference;
    if (difference.unlike_nonfinite == 0 && judging.is_usual(i, difference.size)) continue;
    settle_output(judging, assessment, i, true);
  }
  judging.ask_reference(protocol::EndTrial{});
}

void run_trials(Judging& judging) {
  const std::vector<double> far_scales = judging.lessons.of_task.screening.value_or(Screening{}).far_scales;
  std::vector<Assessment> done;
  for (const TrialPlan& trial : trials_for(judging.operators, judging.is_coarse, far_scales)) {
    if (trial.is_substitute && done.size() > 1) continue;
    judging.announce(fmt::format("checking on {}", trial.name));
    const uint64_t seed = judging.next_seed();
    const std::optional<Expectation> expected = stage(judging, trial, seed, judging.shared_state);
    if (!expected) {
      judging.note(fmt::format("not tried on {}: the reference fails or is not finite there", trial.name));
      continue;
    }
    const protocol::Ran ran = run_candidate(judging, seed, done.empty());
    check_call(judging, *expected, ran);
    const Assessment& assessment = done.emplace_back(compare(judging, trial, Answer::trial));
    if (!trial.is_varied) remember_first(judging, assessment);
    check_buffers(judging);
    if (judging.is_random && !assessment.is_right()) compare_distributions(judging, assessment);
    settle_at_once(judging, assessment);
    if (const int count = ran.configurations.value_or(0);
        count > 1 && !trial.is_varied && judging.backend.traits.tries_configurations)
      try_configurations(judging, trial, *expected, seed, count);
    judging.ask_reference(protocol::EndTrial{});
  }
  settle_rounding(judging, done);
  judging.lap("checking");
}

}  // namespace kw
