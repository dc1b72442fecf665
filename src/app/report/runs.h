#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "data/record.h"

namespace kw {

/// "wrong: transposed": the status, and the kind of any first diagnosis.
std::string failure_kind(const Record& record);

/// Training runs, step by step. A sample is an attempt with those that follow from it in its step.
class Runs {
 public:
  /// Oldest first. An attempt with neither a run nor a step is passed over.
  void enter(const Record& record);

  /// For each run its steps, each with `samples`, `pass_at` for k = 1, 2, 4, ..., `reward` and `failures`.
  nlohmann::ordered_json json() const;

 private:
  struct Step {
    std::map<std::string, std::map<int64_t, bool>> groups;  ///< whether each sample passed, by its first attempt
    std::map<int64_t, int64_t> first_attempts;
    std::map<std::string, int64_t> failures;
    double rewards = 0;
    int64_t rewarded = 0;
  };

  static nlohmann::ordered_json json_of(const Step& step);

  std::map<std::string, std::map<int64_t, Step>> runs_;
};

}  // namespace kw
