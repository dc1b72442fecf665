#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>

#include "app/session/reward.h"
#include "judge/options.h"
#include "search/optimizer.h"
#include "store/rollout.h"

namespace kw {

enum class Action { judge, optimize, repair, compile };

/// One piece of work, from a command, Python or the server, in a form that can wait in a queue or go to another
/// machine.
struct Request {
  Action action = Action::judge;
  Task task;
  Source candidate;  ///< to judge or repair
  OptimizeOptions options;
  bool explain = false;
  bool reports_strict = false;           ///< under other rules, also says whether `strict` passed
  bool uses_cache = false;               ///< takes an earlier verdict on the same code, if there is one
  std::optional<RewardWeights> weights;  ///< gives the report a `reward`

  // For the archive.
  bool is_archived = true;
  Rollout rollout;
  std::string author = "unknown";
  std::optional<int64_t> parent;
};

/// Leaves out the progress callbacks.
nlohmann::ordered_json request_json(const Request& request);

/// Throws a UserError that names the first field at fault. Unknown fields are ignored: see `request_fields`.
Request request_from(const nlohmann::ordered_json& json);

/// The names that `request_from` reads.
std::set<std::string> request_fields();

}  // namespace kw
