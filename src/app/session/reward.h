#pragma once

#include <nlohmann/json_fwd.hpp>

namespace kw {

/// The defaults are those of Dr. Kernel's released reward.
struct RewardWeights {
  double correct = 0.5;
  double speed = 0.5;
  double coverage = 0.5;
  double clip = 3;  ///< the most speedup that counts
};

nlohmann::ordered_json weights_json(const RewardWeights& weights);
/// `weights`, but for those that the object names. Throws a UserError for any other name.
RewardWeights weights_from(const nlohmann::ordered_json& json, const RewardWeights& weights);

/// The same numeric keys for every verdict, as verl wants: `score`, `correct`, `speedup`, `coverage`, `compiled`,
/// `decoy`, `strict_passed`, and `valid`, which is 0 when the task or the machine is at fault. Only a pass earns
/// anything, and what was not measured earns nothing.
nlohmann::ordered_json reward_json(const nlohmann::ordered_json& verdict, const RewardWeights& weights);

/// Whether the candidate's file loaded. An error from Triton's compiler comes later, at the first launch.
bool loaded(const nlohmann::ordered_json& verdict);

}  // namespace kw
