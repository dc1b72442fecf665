#include "judge/core/comparing.h"

#include <fmt/core.h>

#include <algorithm>

#include "judge/diagnose/output_diagnosis.h"

namespace kw {
namespace {

constexpr int64_t whole_truth_bytes = int64_t{256} << 20;
constexpr double tf32_epsilon = 0x1p-10;
constexpr double bfloat16_rounding = 0x1p-8;
constexpr double epsilon_without_truth = 0x1p-19;
constexpr double explaining_s = 2;
constexpr int most_writes_to_a_place = 256;
/// An operand may be as far off as an output. Where jumps are common, the reference's own error shows them.
const protocol::AllowForJumps rare_jumps{.errors = worst_multiple, .most_share = 1e-3, .few = 4};

double truth_share(const Judging& judging) {
  const int64_t bytes = judging.sizes.input_bytes + judging.sizes.peak_bytes;
  if (judging.is_random || bytes <= whole_truth_bytes) return 1;
  return std::min(0.125, static_cast<double>(whole_truth_bytes) / static_cast<double>(bytes));
}

void read_measurements(Judging& judging, const protocol::Measurements& found, Assessment& assessment) {
  const TaskSizes& sizes = judging.sizes;
  const TrialPlan& trial = assessment.trial;
  const Rules rules = judging.options.rules;
  Standard standard{.has_truth = found.has_truth, .leeway = trial.is_probe ? tf32_epsilon : 0};
  standard.is_lenient = trial.is_probe;
  if (judging.task.precision == TaskPrecision::tf32 && (sizes.has_matmul || sizes.has_convolution))
    standard.min_epsilon = tf32_epsilon;
  assessment.truth = standard.has_truth ? "float64" : "the reference";
  if (found.no_truth) {
    const double epsilon = judging.on_gpu() && sizes.has_convolution ? tf32_epsilon : epsilon_without_truth;
    standard.min_epsilon = std::max(standard.min_epsilon, epsilon);
    judging.note(
        fmt::format("compared with the reference itself, taking epsilon as at least {:.2g}, because float64 failed: {}",
                    standard.min_epsilon, *found.no_truth));
  } else if (found.rows) {
    assessment.truth = fmt::format("float64 on {} of {} rows", found.rows->at(0), found.rows->at(1));
    judging.note(
        "float64 ran on part of the batch, the row furthest from the reference included; all rows were compared with "
        "the reference");
  }
  if (judging.may_pass_strict && assessment.answer != Answer::constant) assessment.strict = standard;
  if (rules != Rules::strict) {
    standard.rules = rules;
    standard.leeway = rules == Rules::kernelgym ? bfloat16_rounding : tf32_epsilon;
    standard.is_lenient = trial.is_varied || assessment.answer == Answer::timed;
  }
  assessment.standard = standard;
  assessment.outputs = found.outputs;
}

template <typename Test>
bool any_output(const Assessment& assessment, Test test) {
  return std::any_of(assessment.outputs.begin(), assessment.outputs.end(), test);
}

bool meets(const Assessment& assessment, const Standard& standard) {
  return !any_output(assessment, [&](const Measurement& output) { return !fault_in(output, standard).empty(); });
}

bool meets_all(const Assessment& assessment) {
  return assessment.is_right() && (!assessment.strict || meets(assessment, *assessment.strict));
}

/// A choice that falls another way in float64 makes the reference's error, and with it the limit, far too large.
bool has_flipped(const Measurement& output) {
  return output.epsilon > 0 && output.reference.worst > 16 * output.epsilon * output.scale.worst;
}

double leeway_for_ties(const Assessment& assessment) {
  return std::max(assessment.standard.leeway, assessment.standard.min_epsilon);
}

void keep_plain_differences(Assessment& assessment) {
  assessment.plain_differences.clear();
  for (const Measurement& output : assessment.outputs) assessment.plain_differences.push_back(output.difference.size);
}

void allow_for_ties(Judging& judging, Assessment& assessment) {
  if (!judging.uses_choices) return;
  for (const bool searches : {false, true}) {
    if (meets_all(assessment) && (searches || !any_output(assessment, has_flipped))) return;
    const protocol::AllowForTies request{
        .leeway = leeway_for_ties(assessment), .searches = searches, .must_fit = !judging.lessons.needs_whole_gpu};
    read_measurements(judging, judging.ask_reference(request), assessment);
  }
}

/// It moves the answer's elements one by one, and so comes after ties, which are settled by rows.
void allow_for_overwrites(Judging& judging, Assessment& assessment) {
  if (meets_all(assessment) && !any_output(assessment, has_flipped)) return;
  const protocol::AllowForOverwrites request{.most_ranks = most_writes_to_a_place,
                                             .leeway = leeway_for_ties(assessment),
                                             .must_fit = !judging.lessons.needs_whole_gpu};
  const std::optional<protocol::Measurements> found = judging.ask_reference(request);
  if (!found) return;
  read_measurements(judging, *found, assessment);
  keep_plain_differences(assessment);
  allow_for_ties(judging, assessment);
}

/// One run shows little of the reference's own error in an output of few elements, or at a threshold.
void wobble(Judging& judging, Assessment& assessment, double leeway) {
  const bool has_integers = any_output(assessment, [&](const Measurement& output) {
    return output.epsilon == 0 && !fault_in(output, assessment.standard).empty();
  });
  const int runs = assessment.answer == Answer::constant ? 2 : has_integers ? 16 : 8;
  const std::vector<protocol::Wobbled> found =
      judging.ask_reference(protocol::Wobble{runs, has_integers ? 4 : 1, leeway});
  for (size_t i = 0; i < assessment.outputs.size(); ++i) {
    Measurement& output = assessment.outputs[i];
    ErrorSize& widened = leeway > 0 ? output.stray : output.reference;
    widened = larger_of(widened, found.at(i).stray);
    if (leeway == 0 || assessment.standard.is_lenient) output.unexcused = found[i].unexcused;
  }
}

double share_of_limit(const ErrorReport& report) {
  const auto share = [](double error, double limit) { return error == 0 ? 0 : error / limit; };
  return std::max(share(report.candidate.mean, report.limit.mean), share(report.candidate.worst, report.limit.worst));
}

ErrorReport report_on(const Assessment& assessment, const Measurement& output) {
  const Standard& standard = assessment.standard;
  const bool shows_truth = standard.has_truth && standard.rules == Rules::strict;
  return {output.name,
          assessment.trial.name,
          shows_truth ? assessment.truth : "the reference",
          shows_truth ? output.candidate : output.difference.size,
          shows_truth ? std::optional(output.reference) : std::nullopt,
          limit_for(output, standard)};
}

Diagnosis explain(Judging& judging, const Assessment& assessment, size_t index, bool is_staged) {
  const Measurement& output = assessment.outputs[index];
  const ErrorSize limit = limit_for(output, assessment.standard);
  WrongOutput wrong{output, assessment.trial, assessment.answer == Answer::timed, judging.baked_state};
  if (is_staged) {
    const double noise = assessment.standard.rules == Rules::strict ? output.reference.worst : 0;
    const double threshold = std::min(limit.worst + noise, 0.1 * output.scale.worst);
    wrong.pattern = judging.ask_reference(protocol::FindPattern{index, {threshold, output.difference.size.mean / 2}});
    if (wrong.pattern && wrong.pattern->poisoned.count == 0 && !wrong.is_timed)
      wrong.mistakes = judging.try_on_reference("mistakes", protocol::FindMistakes{index, explaining_s});
  }
  wrong.landmarks = judging.landmarks();
  return diagnose_output(wrong);
}

}  // namespace

bool Assessment::is_right() const { return !outputs.empty() && meets(*this, standard); }

Assessment compare(Judging& judging, const TrialPlan& trial, Answer answer) {
  const Rules rules = judging.options.rules;
  Assessment assessment{trial, answer};
  const auto measure = [&](bool with_truth) {
    const bool must_fit = rules == Rules::strict && judging.on_gpu() && !judging.lessons.needs_whole_gpu;
    const protocol::Compare request{answer, with_truth ? truth_share(judging) : 0, must_fit};
    if (const auto found = judging.ask_reference(request)) read_measurements(judging, *found, assessment);
  };
  const bool with_truth = rules == Rules::strict || (judging.may_pass_strict && answer != Answer::constant);
  if (trial.is_probe && with_truth && answer == Answer::trial) {
    measure(false);  // a probe's limit is so wide that float64 is seldom needed
    if (meets_all(assessment)) return assessment;
  }
  measure(with_truth);
  const auto is_far = [](const Measurement& output) { return output.difference.size.mean > 0.1 * output.scale.mean; };
  if (answer == Answer::constant) {
    if (rules != Rules::strict && !assessment.outputs.empty() && !assessment.is_right())
      wobble(judging, assessment, assessment.standard.leeway);
    return assessment;
  }
  if (rules == Rules::kernelgym && !with_truth && !assessment.is_right() && !any_output(assessment, is_far))
    measure(true);
  keep_plain_differences(assessment);
  allow_for_ties(judging, assessment);
  if (judging.has_overwrites) allow_for_overwrites(judging, assessment);
  assessment.before_jumps = assessment.outputs;
  if (judging.has_jumps && !meets_all(assessment))
    read_measurements(judging, judging.ask_reference(rare_jumps), assessment);
  if (!meets_all(assessment)) wobble(judging, assessment, 0);
  if (const double leeway = assessment.standard.leeway; leeway > 0 && !meets_all(assessment))
    wobble(judging, assessment, leeway);
  return assessment;
}

void settle(Judging& judging, const Assessment& assessment, size_t index, bool is_staged) {
  const Measurement& output = assessment.outputs[index];
  const std::string fault = fault_in(output, assessment.standard);
  const ErrorReport report = report_on(assessment, output);
  std::optional<ErrorReport>& shown = judging.verdict.error;
  const bool is_nearer = !shown || (output.epsilon > 0 && share_of_limit(report) > share_of_limit(*shown));
  if (!fault.empty() || (is_nearer && !assessment.trial.is_probe)) shown = report;
  if (fault.empty()) return;
  judging.verdict.diagnosis = {explain(judging, assessment, index, is_staged)};
  throw Ruling{Status::wrong, fmt::format("{} is wrong on {}: {}", output.name, assessment.trial.name, fault)};
}

std::optional<std::vector<protocol::Expected>> stage(Judging& judging, const TrialPlan& trial, uint64_t seed,
                                                     const std::optional<std::set<std::string>>& shared_state) {
  protocol::Stage request{.seed = seed,
                          .inputs = {trial.is_varied, trial.sign, trial.scale, trial.shifts},
                          .must_be_finite = !judging.has_nonfinite_outputs};
  if (trial.is_varied) {
    request.weights = {shared_state, judging.kept_state()};
    return judging.try_on_reference(trial.name, request);
  }
  std::vector<protocol::Expected> expected = judging.ask_reference(request).value_or(std::vector<protocol::Expected>{});
  judging.has_nonfinite_outputs =
      std::any_of(expected.begin(), expected.end(), [](const auto& output) { return output.nonfinite != 0; });
  return expected;
}

}  // namespace kw
