#pragma once

#include <set>

#include "judge/criteria/criteria.h"
#include "judge/diagnose/output_diagnosis.h"
#include "judge/options.h"
#include "judge/protocol/calls.h"

// What the reference's worker answers, under every back end.
namespace kw {

KW_RECEIVED(ErrorSize, mean, worst)
void from_json(const nlohmann::json& json, Measurement& output);
void from_json(const nlohmann::json& json, WrongPattern& pattern);
void from_json(const nlohmann::json& json, Mistake& mistake);

}  // namespace kw

namespace kw::protocol {

struct TakeSeat {
  int seat = 0;
  KW_REQUEST("take_seat", void, seat)
};

/// From a run on fake tensors.
struct Footprint {
  int64_t input_bytes = 0;
  int64_t state_bytes = 0;
  int64_t output_bytes = 0;
  int64_t peak_bytes = 0;
  bool complete = false;
  bool keeps_batch = false;
};

struct Prepared : Footprint {
  Names operators;
};
KW_RECEIVED(Prepared, input_bytes, state_bytes, output_bytes, peak_bytes, complete, keeps_batch, operators)

struct Prepare {
  const Task& task;
  KW_REQUEST("prepare", Prepared, task)
};

struct CompilePeers {
  KW_REQUEST("compile_peers", void)
};

/// From the first real run.
struct Opened {
  Layout layout;
  Names operators;
  bool random = false;
  bool stateful = false;
  bool uses_choices = false;
  bool has_jumps = false;
  bool has_overwrites = false;
  bool has_branches = false;
  bool is_half_precision = false;
};
KW_RECEIVED(Opened, layout, operators, random, stateful, uses_choices, has_jumps, has_overwrites, has_branches,
            is_half_precision)

struct OpenExchange {
  int slots = 1;
  bool fixed_shapes = false;
  int64_t most_bytes = 0;
  bool free_memory = false;
  KW_REQUEST("open_exchange", Opened, slots, fixed_shapes, most_bytes, free_memory)
};

/// Forgets the last candidate. The descriptor of the shared memory comes with the reply.
struct Begin {
  uint64_t secret = 0;
  KW_REQUEST("begin", void, secret)
};

struct RestoreWeights {
  KW_REQUEST("restore_weights", void)
};

enum class Side { candidate, reference, peer };
void to_json(nlohmann::json& json, Side side);

/// Whether that side left the guard zones, and the inputs that the reference does not change, as they were.
struct RestoreInputs {
  Side side = Side::candidate;
  KW_REQUEST("restore_inputs", bool, side)
};

struct InputVariation {
  bool renews = false;
  std::string sign;
  double scale = 1;
  bool shifts = false;
};
KW_SENT(InputVariation, renews, sign, scale, shifts)

struct WeightVariation {
  std::optional<std::set<std::string>> shared;  ///< what may be perturbed; none for all
  Names baked;
};
KW_SENT(WeightVariation, shared, baked)

/// An output, or an argument or buffer that the reference changes.
struct Expected {
  TensorForm form;
  bool is_returned = false;
  int64_t nonfinite = 0;
};
void from_json(const nlohmann::json& json, Expected& expected);

/// Draws a trial's inputs. Nothing comes back if the reference cannot take them.
struct Stage {
  uint64_t seed = 0;
  InputVariation inputs;
  std::optional<WeightVariation> weights;
  bool must_be_finite = true;
  KW_REQUEST("stage", std::optional<std::vector<Expected>>, seed, inputs, weights, must_be_finite)
};

/// Makes a trial of a timed call.
struct Expect {
  int slot = 0;
  uint64_t seed = 0;
  KW_REQUEST("expect", void, slot, seed)
};

struct Measurements {
  std::vector<Measurement> outputs;
  bool has_truth = false;
  std::optional<std::string> no_truth;         ///< why float64 failed
  std::optional<std::array<int64_t, 2>> rows;  ///< that the truth covers, and all
};
KW_RECEIVED(Measurements, outputs, has_truth, no_truth, rows)

/// Whose answer: the candidate's in a trial or in a timed call, or the reference's own from the first trial.
enum class Answer { trial, timed, constant };
void to_json(nlohmann::json& json, Answer answer);

/// Nothing comes back if the answer has other shapes.
struct Compare {
  Answer answer = Answer::trial;
  double truth_share = 0;
  bool must_fit = false;
  std::array<double, 2> tolerances = fixed_tolerances;
  KW_REQUEST("compare", std::optional<Measurements>, answer, truth_share, must_fit, tolerances)
};

/// Of several writes to one place, the last may stay, or any of the first `most_ranks`. No reply if no place has
/// several.
struct AllowForOverwrites {
  int most_ranks = 0;
  double leeway = 0;  ///< for ties
  bool must_fit = false;
  std::array<double, 2> tolerances = fixed_tolerances;
  KW_REQUEST("allow_for_overwrites", std::optional<Measurements>, most_ranks, leeway, must_fit, tolerances)
};

struct AllowForTies {
  double leeway = 0;
  bool searches = false;
  bool must_fit = false;
  std::array<double, 2> tolerances = fixed_tolerances;
  KW_REQUEST("allow_for_ties", Measurements, leeway, searches, must_fit, tolerances)
};

/// An operand of a step function is near a jump within `errors` times its own error. That counts only if no more than
/// `most_share` of its elements are so, or `few`.
struct AllowForJumps {
  double errors = 0;
  double most_share = 0;
  int few = 0;
  std::array<double, 2> tolerances = fixed_tolerances;
  KW_REQUEST("allow_for_jumps", Measurements, errors, most_share, few, tolerances)
};

struct Wobbled {
  ErrorSize stray;
  int64_t unexcused = 0;
};
KW_RECEIVED(Wobbled, stray, unexcused)

/// Reruns the reference on inputs that are moved a little.
struct Wobble {
  int runs = 0;
  int ulps = 1;
  double leeway = 0;
  KW_REQUEST("wobble", std::vector<Wobbled>, runs, ulps, leeway)
};

struct KeepAsConstant {
  KW_REQUEST("keep_as_constant", void)
};

/// Those of `scales` at which inputs reach a new side of a clamp or comparison.
struct FindFarScales {
  uint64_t seed = 0;
  std::vector<double> scales;
  KW_REQUEST("far_scales", std::vector<double>, seed, scales)
};

struct CollectDraws {
  uint64_t seed = 0;
  KW_REQUEST("collect_draws", void, seed)
};

/// For each output, between each two draws.
struct DrawDistances {
  KW_REQUEST("draw_distances", std::vector<std::vector<std::vector<double>>>)
};

/// For each output whose elements have two outcomes, the candidate's distance from the nearer.
struct DrawGaps {
  KW_REQUEST("draw_gaps", std::vector<std::optional<ErrorSize>>)
};

struct FindPattern {
  size_t output = 0;
  std::vector<double> thresholds;
  KW_REQUEST("pattern", std::optional<WrongPattern>, output, thresholds)
};

struct FindMistakes {
  size_t output = 0;
  double seconds = 0;
  KW_REQUEST("nearest_mistakes", std::vector<Mistake>, output, seconds)
};

/// Those of `names` that the candidate changed although the reference does not.
struct FindChangedBuffers {
  std::set<std::string> names;
  KW_REQUEST("changed_buffers", Names, names)
};

struct EndTrial {
  KW_REQUEST("end_trial", void)
};

struct StageRound {
  int count = 0;
  uint64_t seed = 0;
  bool renews = false;
  bool is_near = false;  ///< the one call's inputs are the last call's but for a few elements
  KW_REQUEST("stage_round", void, count, seed, renews, is_near)
};

struct TimePeer {
  std::string name;
  int count = 0;
  KW_REQUEST("time_peer", Milliseconds, name, count)
};

/// For each timed call and each output, the difference from the reference's.
struct CheckRound {
  int count = 0;
  KW_REQUEST("check_round", std::vector<std::vector<ErrorSize>>, count)
};

struct CountFreeBytes {
  KW_REQUEST("free_bytes", int64_t)
};

}  // namespace kw::protocol
