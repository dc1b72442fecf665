#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "judge/diagnose/diagnosis.h"
#include "judge/options.h"

namespace kw {

/// One candidate to put before the judge.
struct Hearing {
  Task task;
  std::string candidate;
  /// Empty for one that is no new attempt, and is not archived. It may pass with only library calls.
  std::string author;
  std::string chip;  ///< where this machine's GPU is not that chip, the candidate is compiled for it and interpreted
  bool needs_counters = false;
  std::optional<int64_t> parent;
  bool seeks_failure = false;  ///< as in JudgeOptions
};

/// Gives the verdict, with its `attempt`. Called from several threads at once.
using Hear = std::function<nlohmann::ordered_json(const Hearing&)>;

/// Whether a diagnosis of this kind comes from Nsight Compute's counters, and so only from a real GPU.
inline bool needs_counters(std::string_view kind) {
  return kind == "bank_conflicts" || kind == "uncoalesced_access" || kind == "low_occupancy";
}

/// Whether it is a pattern of wrong elements, or a stray access. Which shows depends on the values and the device.
inline bool is_wrong_output(std::string_view kind) { return describes_wrong_output(kind); }

}  // namespace kw
