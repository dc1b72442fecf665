#include "app/reward.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace kw {

using Json = nlohmann::ordered_json;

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
