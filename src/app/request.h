#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "judge/options.h"
#include "search/optimizer.h"

namespace kw {

enum class Action { judge, optimize, repair };

/// One piece of work, from a command, Python or the server, in a form that can wait in a queue or go to another
/// machine.
struct Request {
  Action action = Action::judge;
  Task task;
  Source candidate;  ///< unless the action is to optimize
  OptimizeOptions options;
  bool explain = false;
  bool reports_strict = false;  ///< under other rules, also says whether `strict` passed

  // For the archive.
  std::string author = "unknown";
  std::optional<int64_t> parent;
};

/// Leaves out the progress callbacks.
nlohmann::ordered_json request_json(const Request& request);

/// Throws a UserError that names the first field at fault. Unknown fields are ignored.
Request request_from(const nlohmann::ordered_json& json);

}  // namespace kw
