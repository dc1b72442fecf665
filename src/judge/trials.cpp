#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "judge/diagnosis.h"
#include "judge/judging.h"
#include "judge/tool_output.h"

namespace kw {
namespace {

using nlohmann::json;

struct Trial {
  const char* name;
  bool varied = true;  ///< weights are perturbed, and inputs that the task fixes are renewed
  bool is_signed = false;
  double scale = 1;
  bool only_as_substitute = false;
};

constexpr std::array trials = {
    Trial{.name = "the task's inputs", .varied = false},
    Trial{.name = "signed inputs with perturbed weights", .is_signed = true},
    Trial{.name = "inputs times 8 with perturbed weights", .scale = 8},
    Trial{.name = "new inputs with perturbed weights", .only_as_substitute = true},
};

constexpr int random_draws = 8;
constexpr int64_t whole_truth_bytes = int64_t{256} << 20;
constexpr double tf32_epsilon = 0x1p-10;
constexpr double epsilon_without_truth = 0x1p-19;
constexpr double max_replay_gap = 1e-6;

struct Comparison {
  std::string trial;
  std::string truth;
  Standard standard;
  std::vector<Measurement> outputs;
};

Difference difference_from(const json& found) {
  return {found.at("size"), found.at("outside"), found.at("unlike_nonfinite")};
}

Measurement measurement_from(const json& found) {
  Measurement output{found.at("name"),
                     found.at("elements"),
                     found.at("epsilon"),
                     found.at("scale"),
                     found.at("candidate"),
                     found.at("reference"),
                     difference_from(found.at("difference"))};
  if (!found.at("constant").is_null()) output.constant = difference_from(found["constant"]);
  return output;
}

double truth_share(const Judging& judging) {
  if (judging.options.rules != Rules::strict) return 0;
  const int64_t bytes = judging.sizes.input_bytes + judging.sizes.peak_bytes;
  if (judging.is_random || bytes <= whole_truth_bytes) return 1;
  return std::min(0.125, static_cast<double>(whole_truth_bytes) / static_cast<double>(bytes));
}

bool is_right(const Comparison& comparison) {
  return std::all_of(comparison.outputs.begin(), comparison.outputs.end(),
                     [&](const Measurement& output) { return fault_in(output, comparison.standard).empty(); });
}

/// One run shows little of the reference's own error in an output of few elements, at a threshold or at a near-tie.
void widen_by_wobbling(Judging& judging, Comparison& comparison) {
  const bool has_integers = std::any_of(
      comparison.outputs.begin(), comparison.outputs.end(),
      [&](const Measurement& output) { return output.epsilon == 0 && !fault_in(output, comparison.standard).empty(); });
  if (!has_integers && comparison.standard.rules != Rules::strict) return;
  const json found = judging.ask_reference("wobble", {{"runs", has_integers ? 16 : 8}, {"ulps", has_integers ? 4 : 1}});
  for (size_t i = 0; i < comparison.outputs.size(); ++i) {
    Measurement& output = comparison.outputs[i];
    const ErrorSize stray = found.at(i).at("reference");
    output.reference = {std::max(output.reference.mean, stray.mean), std::max(output.reference.worst, stray.worst)};
    output.unexcused = found[i].at("unexcused");
  }
}

Comparison compare(Judging& judging, const std::string& trial) {
  const json found =
      judging.ask_reference("compare", {{"tolerances", fixed_tolerances},
                                        {"truth_share", truth_share(judging)},
                                        {"must_fit", judging.on_gpu() && !judging.lessons.needs_whole_gpu}});
  const TaskSizes& sizes = judging.sizes;
  Comparison comparison{
      trial, judging.options.rules == Rules::strict ? "float64" : "the reference", {judging.options.rules}};
  if (judging.task.precision == TaskPrecision::tf32 && (sizes.has_matmul || sizes.has_convolution)) {
    comparison.standard.min_epsilon = tf32_epsilon;
  }
  if (const json& why = found.at("no_truth"); !why.is_null()) {
    const double epsilon = judging.on_gpu() && sizes.has_convolution ? tf32_epsilon : epsilon_without_truth;
    comparison.truth = "the reference";
    comparison.standard.min_epsilon = std::max(comparison.standard.min_epsilon, epsilon);
    judging.note(
        fmt::format("compared with the reference itself, taking epsilon as at least {:.2g}, because float64 failed: {}",
                    comparison.standard.min_epsilon, why.get<std::string>()));
  } else if (const json& rows = found.at("rows"); !rows.is_null()) {
    comparison.truth = fmt::format("float64 on {} of {} rows", rows.at(0).get<int64_t>(), rows.at(1).get<int64_t>());
    judging.note(
        "float64 ran on part of the batch, the row furthest from the reference included; all rows were compared with "
        "the reference");
  }
  for (const json& output : found.at("outputs")) comparison.outputs.push_back(measurement_from(output));
  if (!is_right(comparison)) widen_by_wobbling(judging, comparison);
  return comparison;
}

double share_of_limit(const ErrorReport& report) {
  const auto share = [](double error, double limit) { return error == 0 ? 0 : error / limit; };
  return std::max(share(report.candidate.mean, report.limit.mean), share(report.candidate.worst, report.limit.worst));
}

ErrorReport report_on(const Comparison& comparison, const Measurement& output) {
  const bool has_truth = comparison.truth.starts_with("float64");
  return {output.name,
          comparison.trial,
          comparison.truth,
          output.candidate,
          has_truth ? std::optional(output.reference) : std::nullopt,
          limit_for(output, comparison.standard)};
}

WrongPattern pattern_from(const json& found) {
  WrongPattern pattern{found.at("count"),           {},
                       found.at("first"),           found.at("got"),
                       found.at("wanted"),          found.at("unwritten_share"),
                       found.at("nonfinite_share"), found.at("transposed")};
  for (const json& axis : found.at("axes")) {
    pattern.axes.push_back({axis.at("extent"), axis.at("first"), axis.at("last"), axis.at("count")});
  }
  return pattern;
}

/// Throws a Ruling if the output is wrong. `is_staged`: the reference's worker still holds it, and can show where.
void settle(Judging& judging, const Comparison& comparison, size_t index, bool is_staged) {
  const Measurement& output = comparison.outputs[index];
  const ErrorReport report = report_on(comparison, output);
  const std::string fault = fault_in(output, comparison.standard);
  std::optional<ErrorReport>& shown = judging.verdict.error;
  if (!fault.empty() || !shown || (output.epsilon > 0 && share_of_limit(report) > share_of_limit(*shown)))
    shown = report;
  if (fault.empty()) return;
  if (is_staged) {
    const json found = judging.ask_reference(
        "pattern", {{"output", index}, {"threshold", report.limit.worst + output.reference.worst}});
    judging.verdict.diagnosis =
        diagnose_output(output, found.is_null() ? std::nullopt : std::optional(pattern_from(found)));
  }
  throw Ruling{Status::wrong, fmt::format("{} is wrong on {}: {}", output.name, comparison.trial, fault)};
}

void check_forms(Judging& judging, const json& expected, const json& got) {
  const size_t count = expected.size() - judging.updated_buffers.size();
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
  const std::vector<std::string>& shared = judging.shared_state;
  for (const std::string& name : judging.updated_buffers) {
    if (std::find(shared.begin(), shared.end(), name) != shared.end()) continue;
    throw Ruling{Status::wrong,
                 fmt::format("the reference updates its buffer {}, which the candidate does not have", name)};
  }
  if (const json changed = judging.ask_reference("changed_buffers", {{"names", shared}}); !changed.empty()) {
    throw Ruling{Status::wrong, fmt::format("the candidate changed the buffer {}, which the reference leaves alone",
                                            changed.at(0).get<std::string>())};
  }
}

void record_kernelbench(Judging& judging, const Comparison& comparison) {
  judging.verdict.kernelbench = ToleranceReport{.passes = true};
  for (size_t i = 0; i + judging.updated_buffers.size() < comparison.outputs.size(); ++i) {
    Measurement output = comparison.outputs[i];
    output.unexcused.reset();
    const std::string fault = fault_in(output, {Rules::kernelbench});
    if (fault.empty()) continue;
    std::string reason = fmt::format("{}: {}", output.name, fault);
    if (output.epsilon > 0 && output.candidate.mean < output.reference.mean) {
      reason +=
          fmt::format("; the candidate is closer to float64 than the reference is (mean error {:.2g} against {:.2g})",
                      output.candidate.mean, output.reference.mean);
    }
    judging.verdict.kernelbench = ToleranceReport{false, reason};
    return;
  }
}

/// A random output may rightly come from another stream of random numbers.
void compare_distributions(Judging& judging, const Comparison& comparison) {
  for (int draw = 0; draw < random_draws; ++draw) {
    judging.ask_candidate("build");
    judging.ask_candidate("run", {{"seed", judging.next_seed()}, {"replay", false}});
    check_inputs_intact(judging);
    judging.ask_reference("collect_draws", {{"seed", judging.next_seed()}});
  }
  const std::vector<std::vector<std::vector<double>>> distances = judging.ask_reference("draw_distances");
  for (size_t i = 0; i < comparison.outputs.size(); ++i) {
    const Measurement& output = comparison.outputs[i];
    if (fault_in(output, comparison.standard).empty()) continue;
    if (!same_distribution(distances.at(i))) {
      throw Ruling{Status::wrong, fmt::format("{} is wrong on {}: it is random, and matches the reference neither for "
                                              "the same seed nor in distribution",
                                              output.name, comparison.trial)};
    }
    // Two draws of a few elements can be almost any distance apart.
    const double chance = *std::max_element(distances[i].at(1).begin(), distances[i][1].end());
    judging.only_in_distribution.emplace(i, output.elements < 1024 ? 1e299 : 2 * chance);
    judging.note(
        fmt::format("{} is random and was compared in distribution, over {} draws: small errors cannot be seen",
                    output.name, random_draws));
  }
}

/// What the reference expects; nothing if it is not well behaved on this trial.
std::optional<json> stage(Judging& judging, const Trial& trial, uint64_t seed, bool tolerates_nonfinite) {
  const json request = {{"seed", seed}, {"renew", trial.varied}, {"signed", trial.is_signed}, {"scale", trial.scale}};
  if (!trial.varied) return judging.ask_reference("stage", request);
  if (judging.lessons.fatal_trials.contains(trial.name)) return std::nullopt;
  try {
    json expected = judging.workers->reference.call("stage", request, judging.options.timeout_s, judging.held_lease());
    const bool is_finite =
        std::all_of(expected.begin(), expected.end(), [](const json& output) { return output.at("nonfinite") == 0; });
    return is_finite || tolerates_nonfinite ? std::optional(std::move(expected)) : std::nullopt;
  } catch (const WorkerFailure& failure) {
    if (failure.type == "OutOfMemoryError") judging.blame_task(failure);
    if (judging.workers->reference.alive() && failure.detail.find("CUDA error") == std::string::npos)
      return std::nullopt;
    judging.lessons.fatal_trials.insert(trial.name);
    throw Retry{};
  }
}

void run_candidate(Judging& judging, const json& expected, uint64_t seed) {
  judging.shared_state = judging.ask_candidate("build");
  // A replay cannot undo what the candidate's kernels did to the inputs.
  judging.survives_without_kernels &= !judging.changes_inputs;
  const bool is_first = !judging.verdict.kernelbench;
  judging.lap("checking");
  if (is_first && judging.autotunes) judging.take_gpu(GpuUse::exclusive);
  const json ran = judging.ask_candidate("run", {{"seed", seed}, {"replay", judging.survives_without_kernels}});
  judging.lap(is_first ? "first call" : "checking");
  if (is_first && judging.autotunes) judging.take_gpu(GpuUse::shared);

  const std::vector<double> gaps = ran.at("replay_gaps");
  judging.survives_without_kernels =
      std::any_of(gaps.begin(), gaps.end(), [](double gap) { return gap <= max_replay_gap; });
  if (is_first) {
    judging.written_bytes = ran.at("written_bytes");
    if (!judging.verdict.jax) judging.verdict.library_calls = library_calls_among(ran.at("operators"));
  }
  check_forms(judging, expected, ran.at("outputs"));
  check_inputs_intact(judging);
  if (const int64_t overrun = ran.at("overrun_bytes"); overrun > 0) {
    judging.verdict.diagnosis = diagnose_log("illegal memory access");
    throw Ruling{Status::wrong, fmt::format("the candidate wrote {} bytes past the end of a tensor", overrun)};
  }
}

void remember_first(Judging& judging, const Comparison& comparison) {
  record_kernelbench(judging, comparison);
  for (const Measurement& output : comparison.outputs) {
    const ErrorSize limit = limit_for(output, comparison.standard);
    judging.usual_difference.push_back(
        {1.5 * (limit.mean + output.reference.mean), 1.5 * (limit.worst + output.reference.worst)});
  }
  judging.output_epsilon = comparison.outputs.at(0).epsilon;
}

/// An output that is zero but for rounding in one trial is held to the size that it has in the others.
void settle_rounding(Judging& judging, const std::vector<Comparison>& comparisons) {
  for (Comparison comparison : comparisons) {
    for (size_t i = 0; i < comparison.outputs.size(); ++i) {
      Measurement& output = comparison.outputs[i];
      if (!is_only_rounding(output) || judging.only_in_distribution.contains(i)) continue;
      for (const Comparison& other : comparisons) {
        if (other.outputs.at(i).scale.mean > output.scale.mean) output.scale = other.outputs[i].scale;
      }
      settle(judging, comparison, i, false);
      const ErrorSize limit = limit_for(output, comparison.standard);
      if (comparison.trial == trials[0].name) judging.usual_difference[i] = {2 * limit.mean, 2 * limit.worst};
    }
  }
}

bool tells_right_from_wrong(const Comparison& comparison) {
  return std::any_of(comparison.outputs.begin(), comparison.outputs.end(),
                     [&](const Measurement& output) { return !constant_passes(output, comparison.standard); });
}

}  // namespace

void check_inputs_intact(Judging& judging) {
  if (judging.ask_reference("restore_inputs") != true) {
    throw Ruling{Status::wrong, "the candidate wrote to its inputs, or just outside them"};
  }
}

void check_timed_call(Judging& judging, int slot, uint64_t seed) {
  judging.ask_reference("expect", {{"slot", slot}, {"seed", seed}});
  const Comparison comparison = compare(judging, "the new values of a timed call");
  for (size_t i = 0; i + judging.updated_buffers.size() < comparison.outputs.size(); ++i) {
    const Measurement& output = comparison.outputs[i];
    const bool is_usual = output.difference.unlike_nonfinite == 0 &&
                          output.difference.size.worst <= judging.usual_difference.at(i).worst &&
                          output.difference.size.mean <= judging.usual_difference[i].mean;
    if (!is_usual && !judging.only_in_distribution.contains(i)) settle(judging, comparison, i, true);
  }
  judging.ask_reference("end_trial");
}

void run_trials(Judging& judging) {
  std::vector<Comparison> done;
  bool tolerates_nonfinite = false;
  for (const Trial& trial : trials) {
    if (trial.only_as_substitute && done.size() > 1) continue;
    judging.announce(fmt::format("checking on {}", trial.name));
    if (trial.varied) {
      judging.ask_reference("set_weights",
                            {{"perturbed", true}, {"shared", judging.shared_state}, {"seed", judging.next_seed()}});
    }
    const uint64_t seed = judging.next_seed();
    const std::optional<json> expected = stage(judging, trial, seed, tolerates_nonfinite);
    if (!expected) {
      judging.note(fmt::format("not tried on {}: the reference fails or is not finite there", trial.name));
      continue;
    }
    for (const json& output : *expected) tolerates_nonfinite |= output.at("nonfinite") != 0;
    judging.may_shuffle |= trial.is_signed;
    run_candidate(judging, *expected, seed);

    const Comparison& comparison = done.emplace_back(compare(judging, trial.name));
    if (!trial.varied) remember_first(judging, comparison);
    check_buffers(judging);
    if (judging.is_random && !is_right(comparison)) compare_distributions(judging, comparison);
    for (size_t i = 0; i < comparison.outputs.size(); ++i) {
      const Measurement& output = comparison.outputs[i];
      const bool can_wait = is_only_rounding(output) && output.difference.unlike_nonfinite == 0;
      if (!can_wait && !judging.only_in_distribution.contains(i)) settle(judging, comparison, i, true);
    }
    judging.ask_reference("end_trial");
  }
  if (std::none_of(done.begin() + 1, done.end(), tells_right_from_wrong)) {
    throw Ruling{Status::bad_task, fmt::format("{}: a constant would pass: the output does not change by more than the "
                                               "limit with any inputs or weights tried",
                                               judging.task.source.name)};
  }
  settle_rounding(judging, done);
  judging.lap("checking");
}

}  // namespace kw
