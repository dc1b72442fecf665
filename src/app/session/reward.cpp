#include "app/session/reward.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "app/fields.h"

namespace kw {

using Json = nlohmann::ordered_json;

Json weights_json(const RewardWeights& weights) {
  return {{"correct_weight", weights.correct},
          {"speed_weight", weights.speed},
          {"coverage_weight", weights.coverage},
          {"speedup_clip", weights.clip}};
}

RewardWeights weights_from(const Json& json, const RewardWeights& weights) {
  constexpr double kMost = 1e300;
  const Fields fields(json);
  fields.allow_only({"correct_weight", "speed_weight", "coverage_weight", "speedup_clip"});
  return {fields.number("correct_weight", weights.correct, -kMost, kMost),
          fields.number("speed_weight", weights.speed, -kMost, kMost),
          fields.number("coverage_weight", weights.coverage, -kMost, kMost),
          fields.number("speedup_clip", weights.clip, 0, kMost)};
}

bool loaded(const Json& verdict) {
  const std::string status = verdict.at("status");
  if (status == "compile_error") return verdict.at("seconds").contains("loading");
  return status == "pass" || status == "wrong" || status == "decoy" || status == "runtime_error";
}

Json reward_json(const Json& verdict, const RewardWeights& weights) {
  const std::string status = verdict.at("status");
  const auto bit = [](bool holds) { return holds ? 1.0 : 0.0; };
  const double correct = bit(status == "pass");
  const auto earned = [&](const char* name) {
    return verdict.at(name).is_null() ? 0 : correct * verdict.at(name).get<double>();
  };
  const double speedup = earned("speedup");
  const double coverage = earned("coverage");
  return {{"score",
           weights.correct * correct + weights.speed * std::min(speedup, weights.clip) + weights.coverage * coverage},
          {"correct", correct},
          {"speedup", speedup},
          {"coverage", coverage},
          {"compiled", bit(loaded(verdict))},
          {"decoy", bit(status == "decoy")},
          {"strict_passed", bit(verdict.value("strict_passed", status == "pass" && verdict.at("rules") == "strict"))},
          {"valid", bit(status != "bad_task" && status != "unsupported")}};
}

}  // namespace kw
