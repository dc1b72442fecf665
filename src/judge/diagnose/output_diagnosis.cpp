#include "judge/diagnose/output_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "base/plural.h"
#include "base/text.h"
#include "judge/diagnose/diagnosis.h"

namespace kw {
namespace {

using Places = std::vector<std::string>;

/// An explanation may leave this share of the distance from the reference.
constexpr double most_leftover = 0.1;

/// What is wrong, and the landmarks that it may be at, the most likely first.
struct Finding {
  std::string kind;
  std::string cause;
  std::string fix;
  Places places;
};

Diagnosis placed(const Finding& finding, const Landmarks& landmarks, std::string evidence) {
  Diagnosis found{finding.kind, finding.cause, finding.fix, std::move(evidence)};
  for (const std::string& place : finding.places) {
    const auto landmark = landmarks.find(place);
    if (landmark == landmarks.end()) continue;
    found.line = landmark->second.line;
    found.kernel = landmark->second.kernel;
    break;
  }
  return found;
}

std::string box_of(const ElementSet& region) {
  return join(region.axes, ", ", [](const ElementSet::Axis& axis) {
    return axis.last - axis.first + 1 == axis.extent ? ":" : fmt::format("{}:{}", axis.first, axis.last + 1);
  });
}

int64_t volume_of(const ElementSet& region) {
  int64_t volume = 1;
  for (const ElementSet::Axis& axis : region.axes) volume *= axis.last - axis.first + 1;
  return volume;
}

struct Tail {
  std::string start;  ///< "column 64"
  bool is_flat = false;
  bool is_partial_block = false;
  bool is_last_axis = false;
};

/// The region as all that follows some index, along one axis or in memory. Unless it `is_exact`, a few
/// elements may be right by chance.
std::optional<Tail> tail_of(const ElementSet& region, int64_t elements, bool is_exact = false) {
  const auto is_short = [](int64_t first, int64_t extent) {
    return extent - first < int64_t{1} << std::countr_zero(static_cast<uint64_t>(first));
  };
  const auto is_partial = [](const ElementSet::Axis& axis) { return axis.last - axis.first + 1 < axis.extent; };
  const auto axis = std::find_if(region.axes.begin(), region.axes.end(), is_partial);
  if (std::count_if(region.axes.begin(), region.axes.end(), is_partial) == 1 && axis->last + 1 == axis->extent &&
      (is_exact ? region.count == volume_of(region) : 10 * region.count > 9 * volume_of(region)) &&
      region.axes.size() > 1) {
    const auto from_end = region.axes.end() - axis;
    const std::string start = from_end <= 2
                                  ? fmt::format("{} {}", from_end == 1 ? "column" : "row", axis->first)
                                  : fmt::format("index {} of axis {}", axis->first, axis - region.axes.begin());
    return Tail{start, false, is_short(axis->first, axis->extent), from_end == 1};
  }
  if (region.first == 0 || 2 * region.count <= elements - region.first) return std::nullopt;
  return Tail{fmt::format("element {} of {}", region.first, elements), true, is_short(region.first, elements)};
}

std::string factor_in_words(double factor) {
  const auto is = [&](double value) { return std::abs(factor / value - 1) < 0.01; };
  if (is(0.5)) return "half the reference";
  if (is(2)) return "twice the reference";
  if (is(-1)) return "the reference with its sign flipped";
  if (std::abs(factor) < 0.5) return fmt::format("the reference divided by {:.4g}", 1 / factor);
  return fmt::format("the reference times {:.5g}", factor);
}

class Reader {
 public:
  explicit Reader(const WrongOutput& wrong) : wrong_(wrong), output_(wrong.output) {}

  Finding finding() const {
    if (output_.update && output_.update->is_untouched) {
      return {"not_updated",
              fmt::format("The reference updates {} in place, and the candidate leaves it as it was.", name()),
              fmt::format("Store the new values into {} itself.", name()),
              {"load " + name(), "store"}};
    }
    if (!wrong_.pattern) return precision();
    if (wrong_.is_timed && !is_close()) {
      return {"stale_result", "The first call of a new model is right, and a later call with other inputs is not.",
              "Keep nothing from one call to the next that depends on the inputs: compute every answer anew, and "
              "clear any buffer that is added to.",
              at("launch")};
    }
    for (const auto read : {&Reader::unwritten, &Reader::nonfinite, &Reader::explained, &Reader::misplaced}) {
      if (std::optional<Finding> found = (this->*read)()) return *std::move(found);
    }
    return is_close() ? precision() : unexplained();
  }

  std::string evidence() const {
    if (!wrong_.pattern) {
      return fmt::format("the mean difference is {:.2g}, in values of about {:.2g}", output_.difference.size.mean,
                         output_.scale.mean);
    }
    std::string text = fmt::format("{} of {} {} wrong", pattern().wrong.count, counted(output_.elements, "element"),
                                   pattern().wrong.count == 1 ? "is" : "are");
    if (volume_of(pattern().wrong) < output_.elements) text += fmt::format(", all in [{}]", box_of(pattern().wrong));
    for (const WrongPattern::Example& example : pattern().examples) {
      text +=
          fmt::format("; {}[{}] is {} instead of {}", name(), join_numbers(example.index), example.got, example.wanted);
    }
    return text;
  }

  /// A stale weight was baked in by the constructor, which is in no kernel.
  std::optional<int> baking_line() const {
    const Mistake* mistake = best_mistake();
    for (const std::string& operand : mistake != nullptr ? mistake->operands : std::vector<std::string>{}) {
      if (const auto baked = wrong_.baked.find(operand); baked != wrong_.baked.end()) return baked->second;
    }
    return std::nullopt;
  }

 private:
  const std::string& name() const { return output_.name; }
  const WrongPattern& pattern() const { return wrong_.pattern.value(); }  // NOLINT(bugprone-unchecked-optional-access)
  bool has(const std::string& landmark) const { return wrong_.landmarks.contains(landmark); }
  Places at(const std::string& what) const { return {what + " " + name(), what}; }

  Places at(Places first, const std::string& what) const {
    for (std::string& place : at(what)) first.push_back(std::move(place));
    return first;
  }

  bool is_close() const {
    if (output_.epsilon == 0 || output_.difference.unlike_nonfinite > 0) return false;
    const double share = output_.difference.size.worst / output_.scale.worst;
    return (share < 0.02 && 100 * pattern().wrong.count > output_.elements) ||
           share < std::min(0.05, 64 * output_.epsilon);
  }

  Finding not_zeroed() const {
    return {"not_zeroed", fmt::format("{} is updated atomically, but starts as uninitialised memory.", name()),
            "Allocate it with torch.zeros, or fill it with the reduction's neutral value, in every call.",
            at("atomic")};
  }

  std::optional<Finding> unwritten() const {
    const bool is_poisoned = pattern().poisoned.count > 0 && (output_.epsilon > 0 || is_solid(pattern().poisoned));
    const ElementSet& blank = is_poisoned ? pattern().poisoned : pattern().zero;
    if (!is_poisoned && (!is_solid(blank) || 10 * blank.count < 9 * pattern().wrong.count)) return std::nullopt;
    if (const Mistake* mistake = best_mistake();
        mistake != nullptr && mistake->kind == "wrong_padding" && mistake->leftover == 0)
      return std::nullopt;
    if (is_poisoned && has("atomic " + name())) return not_zeroed();
    const std::optional<Tail> tail = tail_of(blank, output_.elements, is_poisoned);
    if (!tail && !is_poisoned && volume_of(blank) < output_.elements) return std::nullopt;
    if (!tail && volume_of(blank) == output_.elements && 10 * blank.count > 9 * output_.elements) {
      return Finding{"unwritten", fmt::format("{} is {}.", name(), is_poisoned ? "never written" : "all zeros"),
                     "Check that the kernel computes and stores into the tensor that is returned, under a mask that is "
                     "ever true, on a grid that is not empty.",
                     at("store")};
    }
    if (!tail) {
      return Finding{"unwritten",
                     fmt::format("{} of {}[{}] {} never written.", counted(blank.count, "element"), name(),
                                 box_of(blank), blank.count == 1 ? "is" : "are"),
                     "Make the store's offsets, its mask and the grid cover the whole output.", at("store")};
    }
    const int64_t written = output_.elements - blank.count;
    if (tail->is_flat && pattern().wrong.first > 0 && pattern().wrong.count > blank.count) return strides();
    const bool is_in_kernel = tail->is_last_axis && (!tail->is_partial_block || 2 * blank.count > written);
    return Finding{"wrong_tail", fmt::format("{} is unwritten past {}.", name(), tail->start),
                   is_in_kernel && !has("loop")
                       ? "Make the block at least as long as the row, or cover the row with a loop or another "
                         "axis of the grid."
                       : "Round the number of blocks up in the grid or loop that covers that axis, and "
                         "mask the last block by the real extent.",
                   tail->is_last_axis ? at({"storing loop"}, "launch") : at("launch")};
  }

  bool is_solid(const ElementSet& region) const {
    return region.count > 1 && (10 * region.count > 9 * volume_of(region) || tail_of(region, output_.elements));
  }

  std::optional<Finding> nonfinite() const {
    if (2 * pattern().nonfinite <= pattern().wrong.count && output_.difference.unlike_nonfinite == 0)
      return std::nullopt;
    if (pattern().nonfinite == 0) return std::nullopt;
    if (has("atomic " + name())) return not_zeroed();
    if (has("store intermediate") && has("load intermediate")) {
      return Finding{"unwritten",
                     fmt::format("A tensor that one kernel stores and another loads is left partly unwritten, so {} "
                                 "has NaN.",
                                 name()),
                     "Check this store's offsets and mask, and that its kernel's grid covers the whole tensor.",
                     {"store intermediate"}};
    }
    Finding found{"overflow", fmt::format("{} has NaN or infinity where the reference is finite.", name()),
                  "Find the first value that overflows, or is read before it is written.", at("result")};
    if (has("exponential")) {
      found.fix = has("maximum") ? "Subtract the true maximum before exp, and see that it is never infinite."
                                 : "Keep the argument of exp at or below zero, as by subtracting the maximum.";
      found.places = {"exponential"};
    } else if (has("root") || has("division")) {
      found.fix = "Guard divisions, roots and logarithms as the reference does, in masked lanes too.";
      found.places = {"root", "division"};
    }
    return found;
  }

  /// Rounding alone may leave more than a tenth of a small error.
  bool explains(double leftover) const {
    const double rounding = 2 * std::max(output_.reference.mean, output_.epsilon * output_.scale.mean);
    return leftover <= std::max(most_leftover * pattern().gap, std::min(rounding, pattern().gap / 3));
  }

  const Mistake* best_mistake() const {
    const Mistake* best = nullptr;
    for (const Mistake& mistake : wrong_.mistakes) {
      if (explains(mistake.leftover) && (best == nullptr || 2 * mistake.leftover < best->leftover)) best = &mistake;
    }
    return best;
  }

  std::optional<Finding> explained() const {
    if (pattern().transposed) {
      return Finding{"transposed", fmt::format("{} is the transpose of the right one.", name()),
                     "Swap the row and column strides in the store.", at("store")};
    }
    const Mistake* mistake = best_mistake();
    const bool is_omission = mistake != nullptr && mistake->kind == "missing_operator";
    const auto beats_it = [&](const WrongPattern::Fit& fit) {
      return output_.epsilon > 0 && output_.elements > 2 && explains(fit.leftover) &&
             (mistake == nullptr || fit.leftover * (is_omission ? 0.25 : 4) <= mistake->leftover);
    };
    const std::string omitted = is_omission ? fmt::format(", as if the {} were left out", operator_of(*mistake)) : "";
    // Truncating to TF32 shrinks every product a little.
    const bool is_rounding = std::abs(pattern().factor.value - 1) < 0x1p-8 && (has("tf32 dot") || has("narrow cast"));
    if (beats_it(pattern().factor) && !is_rounding && pattern().factor.value != 0 &&
        pattern().factor.leftover <= pattern().offset.leftover) {
      return Finding{
          "wrong_factor", fmt::format("{} is {}{}.", name(), factor_in_words(pattern().factor.value), omitted),
          fmt::format("Find the constant that is missing or wrong: the result must be {:.5g} times what it is.",
                      1 / pattern().factor.value),
          at("result")};
    }
    if (beats_it(pattern().offset) && !is_rounding) {
      const double offset = pattern().offset.value;
      return Finding{"wrong_offset",
                     fmt::format("{} is the reference {} {:.4g}{}.", name(), offset < 0 ? "minus" : "plus",
                                 std::abs(offset), omitted),
                     fmt::format("Find the constant that is missing or wrong: the result must be {:.4g} {}.",
                                 std::abs(offset), offset < 0 ? "more" : "less"),
                     at("result")};
    }
    if (mistake == nullptr) return std::nullopt;
    return mistake->operands.empty() ? of_operator(*mistake) : of_operands(*mistake);
  }

  static std::string operator_of(const Mistake& mistake) {
    std::string text = mistake.op;
    for (const std::string_view prefix : {"native_", "safe_"}) {
      if (text.starts_with(prefix)) text.erase(0, prefix.size());
    }
    if (mistake.kind == "missing_operator" && !mistake.numbers.empty())
      text += fmt::format(" with {:.6g}", mistake.numbers[0]);
    return mistake.source.empty() ? text : fmt::format("{} in `{:.160}`", text, mistake.source);
  }

  Finding of_operands(const Mistake& mistake) const {
    const std::string operands = join(mistake.operands, " and ");
    const Places load = at({"load " + mistake.operands[0]}, "result");
    const auto as_if = [&](std::string_view what) {
      return fmt::format("{} is what the reference gives {}.", name(), what);
    };
    if (baking_line() && mistake.kind != "transposed_operand") {
      return {"stale_weights",
              fmt::format("The constructor keeps values computed from {}, which are stale once weights are loaded.",
                          operands),
              fmt::format("Read {} in forward: to transpose it, swap its strides in the kernel.", operands)};
    }
    if (mistake.kind == "transposed_operand") {
      return {mistake.kind, as_if(fmt::format("with {} read transposed", operands)),
              fmt::format("Swap the strides of its last two axes where the kernel loads {}: in memory the last axis is "
                          "the contiguous one.",
                          operands),
              load};
    }
    if (mistake.kind == "ignored_strides") {
      return {mistake.kind, as_if(fmt::format("if {} is read as contiguous, which it is not", operands)),
              "Pass its strides to the kernel, or call .contiguous() on it.", load};
    }
    if (mistake.kind == "missing_term") {
      return {operands.find("bias") == std::string::npos ? "missing_term" : "missing_bias",
              as_if("without " + operands), fmt::format("Load {} and apply it as the reference does.", operands),
              at("result")};
    }
    return {
        "ignored_operand",
        as_if(fmt::format("with {} {}", operands, mistake.kind == "missing_factor" ? "all ones" : "as first built")),
        fmt::format("Load {} in every call and use its values, whatever they start as.", operands), at("result")};
  }

  Finding of_operator(const Mistake& mistake) const {
    const std::string op = operator_of(mistake);
    const auto number = [&](size_t i) { return i < mistake.numbers.size() ? std::llround(mistake.numbers[i]) : 0; };
    const bool is_norm = mistake.op.ends_with("norm") || mistake.op.starts_with("var") || mistake.op.starts_with("std");
    if (mistake.kind == "wrong_padding") {
      const bool is_sum = is_norm || mistake.op == "mean";
      return {mistake.kind,
              fmt::format("The padding of the block takes part in the {}, as zeros beside the {} real values.", op,
                          number(1)),
              is_sum ? fmt::format("Zero the masked lanes after subtracting any mean, and divide by {}.", number(1))
                     : fmt::format("Give masked lanes the value {}inf instead of zero.",
                                   mistake.op.find("min") == std::string::npos ? "-" : ""),
              is_sum ? Places{"last sum", "masked load"} : Places{"masked load", "reduction"}};
    }
    if (mistake.kind == "wrong_variance") {
      return {mistake.kind,
              fmt::format("The {} divides by {} instead of {}.", op, number(0), number(1)),
              fmt::format("Divide by {}.", number(1)),
              {"last sum", "division"}};
    }
    if (mistake.kind == "short_loop") {
      return {mistake.kind,
              fmt::format("The {} covers only elements {} to {} of the {} along its axis.", op, number(0),
                          number(1) - 1, number(2)),
              number(0) > 0 ? "Add each block to the running result instead of replacing that result."
                            : "Loop over all the blocks, rounding their number up, and mask the last one.",
              {"loop", "dot", "reduction"}};
    }
    if (mistake.kind == "missing_rescale") {
      return {mistake.kind,
              fmt::format("In the {}, what earlier blocks of {} have added up is not rescaled when the maximum grows.",
                          op, number(0)),
              "Multiply both the running sum and the accumulator by exp(old maximum - new maximum) in each step.",
              {"last dot", "last sum", "loop"}};
    }
    if (mistake.kind == "wrong_boundary") {
      return {mistake.kind,
              fmt::format("The mask of the {} is off by one at the diagonal.", op),
              fmt::format("Move the comparison of row and column by one, towards the {} columns.",
                          number(0) > 0 ? "earlier" : "later"),
              {"selection"}};
    }
    if (mistake.kind == "wrong_axis") {
      return {mistake.kind,
              fmt::format("The {} runs along axis {} instead of axis {}.", op, number(0), number(1)),
              fmt::format("Reduce along axis {}, with that axis's extent and stride.", number(1)),
              {"reduction"}};
    }
    if (mistake.kind == "wrong_formula") {
      return {mistake.kind, fmt::format("The {} is computed in its other form: one uses erf, and one tanh.", op),
              "Use erf, unless the reference says approximate=\"tanh\".", at("result")};
    }
    if (mistake.kind == "wrong_fp8_format") {
      return {mistake.kind,
              "Values are rounded to the other FP8 format than the reference's.",
              fmt::format("Use the dtype of `{:.160}`.", mistake.source),
              {"fp8 cast"}};
    }
    if (mistake.kind == "wrong_sign") {
      return {mistake.kind, fmt::format("The second operand of the {} has the wrong sign.", op),
              "Swap that plus and minus.", at("result")};
    }
    return {mistake.kind, fmt::format("{} is what the reference gives without the {}.", name(), op),
            "Apply it too, for all values.", at("result")};
  }

  Finding strides() const {
    return {
        "wrong_stride",
        pattern().permuted
            ? fmt::format("{} has the right values in the wrong places.", name())
            : fmt::format("Only the first {} right.", counted(pattern().wrong.first, "element is", "elements are")),
        "Check each offset: an index is multiplied by the stride of its own axis in that tensor, not by a block size.",
        at("store")};
  }

  std::optional<Finding> misplaced() const {
    if (is_close()) return std::nullopt;
    const ElementSet& wrong = pattern().wrong;
    if (pattern().permuted) return strides();
    if (const std::optional<Tail> tail = tail_of(wrong, output_.elements); tail && tail->is_partial_block) {
      return Finding{"wrong_tail", fmt::format("Only the last, partial block is wrong, from {} on.", tail->start),
                     "Mask its loads and stores by the real extent.", at({"masked load"}, "store")};
    }
    const bool starts_right = wrong.first >= 4 && 3 * wrong.first <= output_.elements && !wrong_.trial.is_varied;
    if (starts_right && 10 * wrong.count > 8 * (output_.elements - wrong.first)) return strides();
    if (2 * volume_of(wrong) <= output_.elements && 2 * wrong.count > volume_of(wrong) && wrong.count > 1) {
      return Finding{"wrong_tile", fmt::format("Only {}[{}] is wrong.", name(), box_of(wrong)),
                     "Check how program ids map to that part, and any branch on the program id.", at("store")};
    }
    return std::nullopt;
  }

  Finding precision() const {
    Finding found{"precision", "The answer is close, but less accurate than PyTorch's.",
                  "Use the reference's own formulas and constants, and add long sums block by block.", at("result")};
    if (has("narrow cast") && output_.epsilon < 1e-4) {
      found.fix = "Keep values and sums in float32: this line rounds them to fewer bits.";
      found.places = {"narrow cast"};
    } else if (has("tf32 dot") && output_.epsilon < 1e-4) {
      found.fix = "Pass input_precision=\"ieee\" or \"tf32x3\" to tl.dot, which otherwise truncates float32 to TF32.";
      found.places = {"tf32 dot"};
    } else if (output_.epsilon >= 1e-4) {
      found.fix = "Convert values to float32 after loading them, accumulate in float32, and use exact formulas.";
    }
    return found;
  }

  Finding unexplained() const {
    const TrialPlan& trial = wrong_.trial;
    if (!trial.is_varied) {
      return {"wrong_values", "The values are wrong, in no pattern that points to indexing.",
              "Compare the formula with the reference step by step.", at("result")};
    }
    const std::string cause = fmt::format("It is right on the task's own inputs, but not on {}.", trial.name);
    if (!wrong_.baked.empty() && !trial.is_probe) {
      return {"wrong_values", cause,
              fmt::format("Assume nothing about the inputs' values, and read {} in forward, not in the constructor.",
                          wrong_.baked.begin()->first),
              at("result")};
    }
    const std::string assumed = trial.scale != 1 ? "size" : trial.shifts ? "mean" : "sign";
    return {"wrong_values", cause,
            fmt::format("Follow the reference's formula whatever the {} of the values.", assumed), at("result")};
  }

  const WrongOutput& wrong_;
  const Measurement& output_;
};

}  // namespace

Diagnosis diagnose_output(const WrongOutput& wrong) {
  const Reader reader(wrong);
  Diagnosis found = placed(reader.finding(), wrong.landmarks, reader.evidence());
  if (found.kind == "stale_weights") found.line = reader.baking_line();
  return found;
}

Diagnosis diagnose_overrun(int64_t bytes, const Landmarks& landmarks) {
  return placed({"illegal_address",
                 "A store reaches past the end of its tensor.",
                 "Mask it by the tensor's real extent along every axis, and check its strides.",
                 {"store"}},
                landmarks, fmt::format("{} after the tensor changed", counted(bytes, "byte")));
}

Diagnosis diagnose_overwritten_input(const Landmarks& landmarks) {
  const auto store = landmarks.lower_bound("store argument ");
  const bool is_known = store != landmarks.end() && store->first.starts_with("store argument ");
  const std::string name = is_known ? store->first.substr(store->first.find(' ') + 1, 200) : "an argument";
  return placed({"overwritten_input",
                 fmt::format("The candidate writes to {}, where the reference changes nothing.", name),
                 "Write results to a new tensor, and use no in-place operator on an argument.",
                 {is_known ? store->first : ""}},
                landmarks, "the inputs differ after the call");
}

void blame_configuration(const std::string& settings, const Landmarks& landmarks, std::vector<Diagnosis>& found) {
  const Finding finding{"wrong_configuration",
                        fmt::format("It is wrong with the autotuned configuration {}, and right with another. {}",
                                    settings, found.empty() ? "" : found[0].cause),
                        "Compute the grid and every size from the configuration, as in lambda meta: (triton.cdiv(n, "
                        "meta[\"BLOCK\"]),), or drop that configuration.",
                        {"launch"}};
  const std::set<std::string> of_grids = {"unwritten", "wrong_tail", "wrong_tile", "illegal_address"};
  if (found.empty() || of_grids.contains(found[0].kind)) {
    found = {placed(finding, landmarks, found.empty() ? "" : found[0].evidence)};
  } else {
    found[0].cause = finding.cause;
  }
}

bool describes_wrong_output(std::string_view kind) {
  static const std::set<std::string_view> kinds = {
      "ignored_operand",     "ignored_strides",    "illegal_address", "missing_bias",     "missing_operator",
      "missing_rescale",     "missing_term",       "not_updated",     "not_zeroed",       "overflow",
      "overwritten_input",   "precision",          "short_loop",      "stale_result",     "stale_weights",
      "transposed",          "transposed_operand", "unwritten",       "wrong_axis",       "wrong_boundary",
      "wrong_configuration", "wrong_factor",       "wrong_formula",   "wrong_fp8_format", "wrong_offset",
      "wrong_padding",       "wrong_sign",         "wrong_stride",    "wrong_tail",       "wrong_tile",
      "wrong_values",        "wrong_variance"};
  return kinds.contains(kind);
}

}  // namespace kw
